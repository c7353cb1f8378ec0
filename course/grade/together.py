"""Run the answers that passed alone together, on every exercise's tests, and place the blame.

The reference stands in for the answers that failed, so nobody loses points twice. When a test
fails, the reference is put back for one answer at a time, to find those that the failure needs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..homework.tasks import Task
from .private import CPU_SECONDS
from .report import Report
from .runner import Failure
from .trial import Trial

MAX_EXCUSED = 5  # one edit to shared code can break every test, and each costs several runs


def grade_together(report: Report, trial: Trial, passed: list[Task], extra: list[str]) -> None:
    """`extra` are the private tests that belong to no one task."""
    if len(passed) < (1 if extra else 2):
        return
    for interpreted in False, True:
        if interpreted and not any(task.interpreted for task in passed):
            break
        tasks = [task for task in trial.tasks if task.interpreted == interpreted]
        more = [] if interpreted else extra
        tests = _union([test for task in tasks for test in task.tests] + more)
        limits = [task.cpu_seconds for task in tasks] + [CPU_SECONDS] * len(more)
        passed = JointRun(report, trial, limits, interpreted).until_it_passes(passed, tests)


def _union(tests: list[str]) -> list[str]:
    """Each test once, and file by file, so that a file's fixtures are set up once."""
    needed = [t for t in dict.fromkeys(tests) if "::" not in t or t.partition("::")[0] not in tests]
    return sorted(needed, key=lambda test: test.partition("::")[0])


class JointRun:
    def __init__(
        self, report: Report, trial: Trial, limits: list[float], interpreted: bool
    ) -> None:
        self.report, self.trial, self.limits = report, trial, limits
        self.run = partial(trial.run, cpu_seconds=sum(limits), interpreted=interpreted)

    def until_it_passes(self, answers: list[Task], tests: list[str]) -> list[Task]:
        """Take out the answers that are to blame, and return the others."""
        excused = 0
        while answers and tests and (failure := self.run(answers, tests)):
            tests = failure.collected or tests
            if blamed := self._blame(answers, tests, failure):
                answers = [answer for answer in answers if answer not in blamed]
                continue
            excused += 1
            if not failure.test or excused == MAX_EXCUSED:
                self.report.notes.append("the answers were not tested together any further")
                break
            tests = [test for test in tests if not _is_at(failure, test)]
        return answers

    def _blame(self, answers: list[Task], tests: list[str], first: Failure) -> list[Task]:
        """Deduct for a failure and return who lost, or else note why nobody did."""
        # An endless loop is met again at each step below, so it does not get the whole allowance.
        seconds = 2 * max(self.limits) if first.at_limit and first.test else sum(self.limits)
        failing = [test for test in tests if _is_at(first, test)] or tests
        rerun = partial(self.run, tests=failing, cpu_seconds=seconds)
        failure = rerun(answers)
        if not failure and not first.at_limit and first.test in tests[1:]:
            # It may need some state that the tests before it left behind.
            rerun = partial(rerun, tests=tests[: tests.index(first.test) + 1])
            failure = rerun(answers)
        if not failure:
            if not first.at_limit:  # or the answers are only slow, and each kept to its own limit
                self._note("a test failed once, and then passed", first)
            return []
        if without_answers := rerun([]):
            self._excuse(without_answers, on_reference=rerun(None))
            return []
        needed = answers
        for answer in answers:
            fewer = [other for other in needed if other != answer]
            if fewer and (still := rerun(fewer)):
                needed, failure = fewer, still
        self._deduct(needed, failure)
        return needed

    def _excuse(self, failure: Failure, on_reference: Failure | None) -> None:
        if on_reference:
            self.report.complete = False
            self._note("a test fails on the reference too, which is the grader's failure", failure)
        else:
            edited = ", ".join(self.trial.other_edits()[:8]) or "imports, or top-level code"
            cause = f"a test fails because of changes outside the exercises ({edited})"
            self._note(cause, failure)

    def _note(self, cause: str, failure: Failure) -> None:
        self.report.notes.append(f"with the answers together, {cause}. It costs nothing. {failure}")

    def _deduct(self, blamed: Sequence[Task], failure: Failure) -> None:
        who = " and ".join(map(_describe, blamed))
        if len(blamed) == 1:
            verdict = f"{who} is enough to break one of the other tests, so it earns nothing"
        else:
            verdict = f"{who} fail when they run together, so each loses half of its points"
        for place, mark in enumerate(self.report.marks):
            if any(task.name == mark.name for task in blamed):
                score = 0 if len(blamed) == 1 else mark.max_score - mark.max_score // 2
                output = f"its own tests passed, but {verdict}.\n{failure}"
                self.report.marks[place] = replace(mark, score=score, output=output)


def _is_at(failure: Failure, test: str) -> bool:
    """A file that cannot be imported fails each of its tests."""
    return failure.test in (test, test.partition("::")[0])


def _describe(task: Task) -> str:
    return f"{task.name} ({', '.join(target.partition('::')[2] for target in task.targets)})"
