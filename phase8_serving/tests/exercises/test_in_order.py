"""`show_all`, on an engine that finishes its requests in a given order."""

import io
import random
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest

from ...stepllm import CompletionOutput, RequestOutput
from ...stepllm.cli.generate import show_all
from ...stepllm.cli.prompt_file import Entry
from ..helpers import SEED


class Screen(io.StringIO):
    def answer(self, prompts, order, failing=None, then=None):
        """An answer is its prompt in capitals. `seen` is the screen after each one has ended."""

        def run(requests):
            for index in order:
                reason = "error" if index == failing else "stop"
                output = CompletionOutput(prompts[index].upper(), [], reason, None, 0)
                yield RequestOutput(str(index), [], [output], 0)
                self.seen.append(self.getvalue())
            if then:
                raise then

        def write(entry, result):
            return entry.record["prompt"] + result.outputs[0].text

        self.seen, llm = [], SimpleNamespace(engine=SimpleNamespace(run=run))
        entries = [Entry("a line", {"prompt": prompt}) for prompt in prompts]
        requests = [SimpleNamespace(request_id=str(i)) for i in range(len(prompts))]
        with redirect_stdout(self):
            show_all(llm, entries, requests, write)
        return self.getvalue()


def test_one_answer_releases_all_that_waited_for_it_and_no_others():
    screen = Screen()
    assert screen.answer("zyxwvu", order=[2, 1, 4, 0, 3, 5]) == "zZyYxXwWvVuU"
    assert screen.seen == ["", "", "", "zZyYxX", "zZyYxXwWvV", "zZyYxXwWvVuU"]


def test_answers_that_end_in_any_order_are_each_printed_once():
    prompts = [f"{i}," for i in range(25)]
    order = random.Random(SEED).sample(range(25), 25)
    assert Screen().answer(prompts, order) == "".join(prompt * 2 for prompt in prompts)


def test_an_empty_text_holds_nothing_up():
    screen = Screen()
    screen.answer(["a", "", "c", "d"], order=[1, 2, 0, 3])
    assert screen.seen == ["", "", "aAcC", "aAcCdD"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_what_is_held_at_an_exception_is_printed_in_order_and_the_exception_passes(error):
    screen = Screen()
    with pytest.raises(error):
        screen.answer("zyxwvutsrqpo", order=[11, 0, 2, 10, 5], then=error)
    assert screen.getvalue() == "zZxXuUpPoO"


def test_an_answer_that_fails_does_not_cost_those_after_it():
    screen = Screen()
    with pytest.raises(ValueError, match="1 failed"):
        screen.answer("abcd", order=[3, 0, 2, 1], failing=0)
    assert screen.getvalue() == "bBcCdD"


def test_a_terminal_is_spared_control_characters_as_show_spares_it():
    screen = Screen()
    screen.isatty = lambda: True
    with pytest.raises(RuntimeError):
        screen.answer("\1-\2", order=[0, 2], then=RuntimeError)
    assert screen.getvalue() == r"\x01\x01\x02\x02"
