"""The race's end of the pipe to `openvino_peer.py`, which may run under another Python."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from electives.stepllm.bench import Job

SCRIPT = Path(__file__).with_name("openvino_peer.py")


@dataclass(frozen=True)
class OpenVino:
    python: str
    file: Path  # GGUF
    threads: int
    float32: bool = False  # arithmetic and KV cache; otherwise OpenVINO chooses, by the CPU

    @contextmanager
    def start(self) -> Iterator[Callable[[list[Job]], float]]:
        """A function that answers jobs, and returns the seconds that the peer took."""
        precision = "float32" if self.float32 else "default"
        command = [self.python, str(SCRIPT), str(self.file), str(self.threads), precision]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer:
            try:
                yield partial(ask, peer)
            finally:
                peer.terminate()


def ask(peer: subprocess.Popen[str], jobs: list[Job]) -> float:
    request = [(job.prompt_token_ids, job.max_tokens) for job in jobs]
    print(json.dumps(request), file=peer.stdin, flush=True)
    for line in peer.stdout or ():
        if reply := line.partition("result: ")[2]:  # OpenVINO prints lines of its own too
            result = json.loads(reply)
            wanted = [job.max_tokens for job in jobs]
            if result["lengths"] != wanted:
                raise ValueError(f"OpenVINO made {result['lengths']} tokens, not {wanted}")
            return float(result["seconds"])
    raise ValueError("OpenVINO stopped without an answer: see its error above")


def check_installed(python: str) -> None:
    advice = "give --openvino-python a Python that has openvino-genai"
    try:
        done = subprocess.run([python, "-c", "import openvino_genai"], capture_output=True)
    except OSError as error:
        raise ValueError(f"cannot run {python} ({error.strerror}): {advice}") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"{python} cannot import OpenVINO GenAI ({reason}): {advice}")
