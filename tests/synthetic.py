"""A course of three small phases, for testing the tools without the real one."""

import subprocess

from course.__main__ import main

PHASES = ("phase0_first", "phase1_second", "phase2_third")

ENGINE = '''"""An engine."""

LIMIT = 8


class Engine:
    """Runs requests."""

    def add(self):
        return "added"

    def step(self):
        return "stepped"
'''


def chapters(**claims):
    """The text of a chapters.toml."""
    return "".join(
        f'[[chapter]]\nname = "{name}"\ntitle = "A title"\ndefinitions = {definitions!r}\n'
        for name, definitions in claims.items()
    )


class Course:
    """The second phase changes `step` and adds a cache. The third changes LIMIT and drops it."""

    def __init__(self, root):
        self.root = root
        batched = ENGINE.replace("stepped", "batched")
        for number, engine in enumerate([ENGINE, batched, batched.replace("= 8", "= 16")]):
            self.write(number, "stepllm/engine.py", engine)
            self.write(number, "stepllm/tiny/weights.bin", b"\0\1")
            for name in ["basics", "batching", "cache", "limit"][: (1, 3, 4)[number]]:
                self.write(number, f"tests/test_{name}.py", "")
        self.write(1, "stepllm/cache.py", "def lookup():\n    return None\n")
        self.write(0, "chapters.toml", chapters(basics=["engine.py", "tiny/"]))
        self.write(
            1, "chapters.toml", chapters(batching=["engine.py::Engine.step"], cache=["cache.py"])
        )
        self.write(2, "chapters.toml", chapters(limit=["engine.py::LIMIT", "cache.py"]))

    def path(self, number, file):
        return self.root / PHASES[number] / file

    def read(self, number, file):
        return self.path(number, file).read_text(encoding="utf-8")

    def write(self, number, file, content):
        path = self.path(number, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode("utf-8"))

    def replace(self, number, file, old, new):
        assert old in self.read(number, file)
        self.write(number, file, self.read(number, file).replace(old, new))

    def snapshot(self):
        return {path: path.read_bytes() for path in self.root.glob("phase*/**/*.*")}

    def commit(self):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        git += ["-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Save"]):
            subprocess.run([*git, *words], cwd=self.root, check=True, capture_output=True)

    def run(self, *words):
        return main([*words, "--root", str(self.root)])
