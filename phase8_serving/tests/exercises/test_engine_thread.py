"""`EngineLoop.run`. The words of the orders are explained in loop_rig.py."""

from ..helpers import SEED
from .loop_rig import run


def story(*arrivals, during_step=None):
    return " ".join(run(*arrivals, during_step=during_step).log)


def test_an_idle_loop_waits_again_and_again_and_never_steps():
    assert story("", "", "", "stop") == "wait wait wait wait"


def test_orders_that_bring_no_work_are_carried_out_in_turn_with_no_step():
    assert story("a b c", "", "d", "stop") == "wait a b c wait wait d wait"


def test_it_steps_without_waiting_until_the_work_has_run_out():
    steps = 3 + SEED % 5
    expected = ["wait", f"add{steps}", *["step"] * steps, "wait", "wait", "add1", "step", "wait"]
    assert run(f"add{steps}", "", "add1", "stop").log == expected


def test_the_inbox_is_emptied_before_each_step():
    told = story("add3 a add1", "stop", during_step={1: "b c d", 2: "add2"})
    assert told == "wait add3 a add1 step b c d step add2 step step wait"


def test_an_order_that_comes_during_the_last_step_is_not_lost():
    assert story("add1", "stop", during_step={1: "a add1"}) == "wait add1 step a add1 step wait"


def test_no_step_follows_an_order_that_takes_the_work_away():
    assert story("add9", "stop", during_step={2: "drop"}) == "wait add9 step step drop wait"


def test_stop_ends_the_loop_after_the_orders_before_it_though_work_is_left():
    assert story("add9", during_step={2: "a b stop"}) == "wait add9 step step a b"
    assert story("add9 stop") == "wait add9"


def test_the_lock_is_held_from_an_order_until_the_work_has_run_out_and_no_longer():
    loop = run("", "a", "add3", "", "add9", during_step={1: "b add1", 5: "stop"})
    assert loop.lock_faults == []
    assert loop.engine.lock.depth == 0, "the lock is still held at the end"
