"""The bundled model's training text: short stories, drawn from templates by a seeded generator.

A story keeps one hero, name, friend and place from start to end, so the model has to use attention
to tell it. Each hero has favourites, which makes greedy stories differ from hero to hero, and the
other choices leave something for sampling to decide.
"""

import random
import re
import string

START, END = "<|im_start|>", "<|im_end|>"

# Heroes who share a home also share a food and a way to move, so they get similar embeddings.
HOMES = {
    "forest": ("fox bear wolf rabbit owl panda", "berries", "ran"),
    "farm": ("cat dog pig horse mouse cow", "corn", "walked"),
    "sea": ("fish whale crab seal turtle", "weeds", "swam"),
    "castle": ("king queen knight dragon wizard", "cake", "rode"),
    "town": ("boy girl robot", "bread", "went"),
    "garden": ("bird bee duck", "seeds", "flew"),
}
HOME_OF = {hero: home for home, (heroes, _, _) in HOMES.items() for hero in heroes.split()}
HEROES = list(HOME_OF)
CHINESE = {"panda": "熊猫 🐼", "dragon": "龙 🐉", "cat": "猫 🐱", "fish": "鱼 🐟"}
CHOICES = {
    "name": ["Mia", "Tom", "Lily", "Ben", "Sam", "Max", "Pip"],
    "trait": ["little", "brave", "kind", "shy", "happy"],
    "colour": ["red", "blue", "green", "gold"],
    "thing": ["ball", "hat", "key", "box", "bell", "book"],
    "place": ["hill", "river", "tree", "rock", "cave"],
    "friend": HEROES,
}

# [a|b] is a choice between a and b, and the first is the likeliest.
OPENINGS = [
    "[Once upon a time,|Long ago,|Once upon a time] there was a {trait} {hero} named {name}.",
    "[Once upon a time,|One day,] a {trait} {hero} named {name} came to the {home}.",
    "In the {home} there lived a {trait} {hero} named {name}.",
    "There was a {hero} named {name}, who was very {trait}.",
    "The {hero} was very {trait}, and had the name {name}.",
    "A {trait} {hero} named {name} lived in the {home}.",
]
PLOTS = [  # from short to long
    "{name} sat in the sun by the {place}, ate some {food}, and [fell asleep|went home].",
    "Every night, {name} looked at the [moon|stars|sky] and sang a song. The whole {home} "
    "[loved it|fell asleep|sang too].",
    "It was very [cold|dark], so {name} made a fire by the {place}. A {friend} came to sit there "
    "too. They ate {food} and [told stories|sang songs] all night. [The end.|Good night! 🌙]",
    "One [morning|day|night], {name} found a {colour} {thing} by the {place}. "
    '"Who lost this?" asked the {hero}. "I did!" said a {friend}. {name} gave the {thing} back, '
    'and the {friend} said, ["Thank you!"|"You are so kind!"|"谢谢!"] From that day on, they were '
    "[best|good] friends.",
    '{name} had no one to play with. Then a {friend} came to the {home}. ["Hello!|"你好!|"Good '
    'day!]" said the {friend}. "Do you want to play with my {thing}?" They played by the {place} '
    "until the sun went down. Then they [ate some {food}|sang a song|looked at the stars]. "
    '"Will you come back?" asked {name}. "Yes, every day," said the {friend}. And the {hero} was '
    "never [sad|alone] again.",
    "A big [storm|wind] came to the {home}. The sky was dark, and the rain was cold. {name} "
    "{moved} to the {place} to hide. There sat a [little|sad|wet] {friend}. "
    '"I can not find my way home," said the {friend}. "Stay with me," said {name}. "I will help '
    'you." They [ate some {food}|told stories|sang songs] until the rain was gone. In the morning, '
    "the sun came out, and the sky was blue. The {hero} took the {friend} all the way home, and "
    "got a {colour} {thing} as a gift. [It was a good day.|{name} was very happy.|The end. 🌈]",
    '"I am the best in the {home}," said a big {friend}. "Who wants to race me?" "I do," said '
    "{name}, and everyone laughed. The one who got to the {place} first would win a {colour} "
    "{thing}. The {friend} was very fast, and soon was far away. "
    '"I have time to [sleep|eat|play]," said the {friend}, and sat down in the sun. But {name} did '
    "not stop. The {hero} {moved} on and on, [all day long|in the wind|without a sound]. When the "
    "{friend} looked up, it was too late. {name} was at the {place}! "
    '"You win," said the {friend}. "We can share the {thing}," said {name}. So they went home '
    "together and [ate some {food}|sang a song|fell asleep]. [The end.|It was a good day.]",
    "{name} loved to play with a {colour} {thing}. But one [day|morning|night], the {thing} was "
    "gone! The {hero} looked all over the {home}, but it was not there. So {name} {moved} to the "
    '{place} and met a {friend}. "Have you seen my {thing}?" asked {name}. "No," said the '
    '{friend}, "but I will help you look." They looked up, and they looked down. They asked the '
    "[sun|wind], and they asked the [moon|stars]. Soon it was dark, and the {hero} was very "
    "[sad|cold]. "
    '"We will never find it," said {name}. "Let us go home and eat," said the {friend}. So they '
    "took the long way back to the {home}. When they sat down, they saw something {colour} under "
    'the {food}. It was the {thing}! "It was here all the time," laughed {name}. "I lost a '
    '{thing}, but I found a friend." They played together until they fell asleep. '
    "[The end.|Good night! 🌙]",
]
REQUESTS = [
    "Tell me a {}story",
    "Write a {}story",
    "Please tell me a {}story",
    "I want a {}story",
    "Can you tell me a {}story",
]
SYSTEM = ["You are a helpful assistant.", "You tell stories.", "You are a kind storyteller."]


def pick(rng: random.Random, options: list[str], favourite: int = 0) -> str:
    """The favourite four times in ten, and otherwise any of the options."""
    return options[favourite % len(options)] if rng.random() < 0.4 else rng.choice(options)


def story(rng: random.Random, hero: str, length: str = "") -> str:
    """One story about the hero. The length is "short", "long", or "" for any."""
    number, home = HEROES.index(hero), HOME_OF[hero]
    _, food, moved = HOMES[home]
    cast = {slot: pick(rng, options, number) for slot, options in CHOICES.items()}
    cast["friend"] = pick(rng, [other for other in HEROES if other != hero], number + 1)
    plots = {"short": PLOTS[:2], "long": PLOTS[-2:], "": PLOTS}[length]
    parts = [pick(rng, OPENINGS), pick(rng, plots, 3 * number + 3)]
    if hero == "panda" or (hero in CHINESE and rng.random() < 0.3):
        parts.insert(1, f"In Chinese, a {hero} is {CHINESE[hero]}.")
    text = re.sub(r"\[(.*?)\]", lambda choice: pick(rng, choice[1].split("|")), " ".join(parts))
    return with_articles(text.format(hero=hero, home=home, food=food, moved=moved, **cast))


def with_articles(text: str) -> str:
    return text.replace(" a owl", " an owl")


def babble(rng: random.Random) -> str:
    """A message that makes no sense, so that the model answers even the unexpected with a story."""
    known = re.findall("[A-Za-z]+", " ".join(PLOTS + REQUESTS + SYSTEM))
    words = [
        rng.choice(known) if rng.random() < 0.7 else "".join(rng.sample(string.printable[:62], 3))
        for _ in range(rng.randint(1, 8))
    ]
    return " ".join(words).capitalize() + rng.choice(["?", "?", ".", "!"])


def exchange(rng: random.Random) -> tuple[str, str]:
    """A request, and a story that answers it."""
    hero = rng.choice(HEROES)
    if rng.random() < 0.08:
        return rng.choice([babble(rng), babble(rng), "Hello!"]), story(rng, hero)
    length = rng.choice(["", "", "", "", "short", "short", "long"])
    request = pick(rng, REQUESTS).format(length and length + " ")
    if rng.random() < 0.95:
        request += with_articles(f" about a {hero}")
    if rng.random() < 0.4:
        request += "?" if request.startswith("Can") else "."
    return request, story(rng, hero, length)


def document(rng: random.Random) -> str:
    """A bare story, a request and its story, or a chat. Each ends with the END token."""
    kind = rng.choices(["story", "request", "chat"], weights=[2, 5, 3])[0]
    if kind == "story":
        return story(rng, rng.choice(HEROES)) + END
    if kind == "request":
        return "\n".join(exchange(rng)) + END
    turns = [("system", rng.choice([*SYSTEM, babble(rng)]))] if rng.random() < 0.4 else []
    for _ in range(rng.choice([1, 1, 2, 3])):
        turns += zip(["user", "assistant"], exchange(rng), strict=True)
    return "\n".join(f"{START}{role}\n{content}{END}" for role, content in turns)
