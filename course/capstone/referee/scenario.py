"""The traffic: chats, questions about long documents, and short urgent requests.

Time is measured in units of work: see `run.py`. Traffic grows steadily from nothing to far more
than an engine can serve, so a better engine always has more to win.
"""

import math
import random
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from phase0_basics import stories

MEMORY = 20 * 2**20  # bytes for the weights and the cache, which is far too little
SPAN = 80_000  # within which every chat, document and urgent request first appears
CHATS, TURNS = 60, 3
DOCUMENTS, QUESTIONS = 36, 3
URGENT = 212
QUICK = 0.5  # the size of a quick run. Much smaller, and the rush ends before the queue is long.
# How long a user will wait for the first token, and for each one after it on average.
TARGETS = {"chat": (1200, 100), "document": (3000, 130), "urgent": (500, 100)}


@dataclass(frozen=True)
class Request:
    name: str
    kind: str
    sent: int
    text: list[int]
    max_tokens: int
    follows: str | None = None  # a turn whose prompt and answer come before this one's text

    @property
    def first_token_due(self) -> int:
        return self.sent + TARGETS[self.kind][0]

    @property
    def last_token_due(self) -> int:
        return self.first_token_due + (self.max_tokens - 1) * TARGETS[self.kind][1]


class Scenario:
    """A `size` below 1 gives a shorter one, with traffic just as heavy."""

    def __init__(self, folder: Path, seed: int, size: float = 1) -> None:
        self.seed, self.size, self.rng = seed, size, random.Random(seed)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.personas = [turn("system", self.prose(2)) for _ in range(3)]
        self.requests: list[Request] = []
        for add, count in (self.chat, CHATS), (self.document, DOCUMENTS), (self.urgent, URGENT):
            count = math.ceil(count * size)
            for number in range(count):  # evenly but for a jitter, so that seeds are alike
                add(number, int(SPAN * size * math.sqrt((number + self.rng.random()) / count)))
        self.requests.sort(key=lambda request: request.sent)

    def chat(self, number: int, sent: int) -> None:
        opening, follows = self.encode(self.rng.choice(self.personas))[:96], None
        for index in range(TURNS):
            name, text = f"chat-{number}-{index}", opening + self.ask()
            request = Request(name, "chat", sent, text, self.rng.randint(24, 64), follows)
            self.requests.append(request)
            opening, follows = self.encode(f"{stories.END}\n"), name
            sent = request.last_token_due + self.rng.randint(0, 3000)

    def document(self, number: int, sent: int) -> None:
        pages = self.encode(turn("system", self.prose(20)))[: self.rng.randint(500, 800)]
        for index in range(QUESTIONS):
            name, text = f"document-{number}-{index}", pages + self.ask()
            self.requests.append(Request(name, "document", sent, text, self.rng.randint(16, 48)))
            sent += self.rng.randint(500, 9000)

    def urgent(self, number: int, sent: int) -> None:
        request = Request(f"urgent-{number}", "urgent", sent, self.ask(), self.rng.randint(4, 12))
        self.requests.append(request)

    def prose(self, count: int) -> str:
        heroes = self.rng.choices(stories.HEROES, k=count)
        return " ".join(stories.story(self.rng, hero) for hero in heroes)

    def ask(self) -> list[int]:
        question, _ = stories.exchange(self.rng)
        return self.encode(f"{turn('user', question)}{stories.START}assistant\n")

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)


def turn(role: str, content: str) -> str:
    return f"{stories.START}{role}\n{content}{stories.END}\n"
