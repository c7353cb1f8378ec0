"""One submission, ready to be tested with any choice of its answers in the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..homework.starter import fingerprints
from ..homework.tasks import Task
from .runner import Failure, Runner
from .splice import combine
from .submission import Submission, edits


@dataclass(frozen=True)
class Trial:
    submission: Submission
    reference: Mapping[str, bytes]
    problems: Mapping[str, str]  # see `unreadable`
    tasks: Sequence[Task]  # those that were set in the folder
    checks: Mapping[str, bytes]  # the files beside the engine
    runner: Runner

    def run(
        self,
        answers: Sequence[Task] | None,
        tests: Sequence[str],
        cpu_seconds: float,
        interpreted: bool,
    ) -> Failure | None:
        """With no answers, the student's other edits are still in. With None, nothing is."""
        engine = self.reference if answers is None else self._engine(answers)
        files = {f"stepllm/{name}": text for name, text in engine.items()} | dict(self.checks)
        hidden = [target for task in self._others(answers or []) for target in task.targets]
        return self.runner.attempt(files, tests, cpu_seconds, hidden, interpreted)

    def other_edits(self) -> list[str]:
        """The definitions outside the tasks that the student changed, or added to our files."""
        engine = self._engine([])
        changed = {
            file: engine[file] for file, ours in self.reference.items() if engine[file] != ours
        }
        return edits(changed, fingerprints({file: self.reference[file] for file in changed}))

    def _engine(self, answers: Sequence[Task]) -> dict[str, bytes]:
        return combine(self._others(answers), self.submission, self.reference, self.problems)

    def _others(self, answers: Sequence[Task]) -> list[Task]:
        return [task for task in self.tasks if task not in answers]
