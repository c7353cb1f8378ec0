import json

import pytest

from course.__main__ import main
from course.race.entrants import Heat
from course.race.limit import Rates, shortest_time
from course.race.report import table
from phase8_serving.stepllm import LLM, TINY
from phase8_serving.stepllm.server import background_server


def test_a_race_against_a_server_saves_every_round(tmp_path, capsys):
    saved = tmp_path / "race.json"
    options = ["--model", "tiny", "--rounds", "1", "--threads", "1", "--workloads", "single"]
    with background_server(LLM(attention_backend="reference")) as url:
        peer = ["--entrants", "--url", f"peer={url}"]
        assert main(["race", *options, "--json", str(saved), *peer]) == 0
    results = json.loads(saved.read_text(encoding="utf-8"))
    assert results["format_version"] == 1
    speeds = results["tokens_per_second"]["single"]
    assert {name: len(rounds) for name, rounds in speeds.items()} == {"stepllm": 1, "peer": 1}
    assert f"{speeds['stepllm'][0] / speeds['peer'][0]:.2f}x" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["generate-float32", "continuous-float32"])
def test_transformers_produces_every_token_it_is_timed_for(kind):
    """Each entrant raises if an answer comes out short."""
    assert Heat(kind, TINY, "", {"single": 1}).run().keys() == {"single"}


def test_an_answer_that_is_cut_short_is_an_error_and_not_a_speed():
    llm = LLM(attention_backend="reference", max_model_len=100)
    with background_server(llm) as url, pytest.raises(ValueError, match="1 requests failed"):
        Heat("server", TINY, url, {"single": 1}).run()


def test_the_limit_is_the_slower_of_memory_and_arithmetic_and_counts_a_prefix_once():
    weights = 2 * (951_424 - 128)  # in bfloat16, without the last norm
    assert shortest_time(TINY, [[1]], [10], Rates(weights, 1e30)) == pytest.approx(10)
    arithmetic = Rates(1e30, 1)
    prompt = list(range(100))
    one = shortest_time(TINY, [prompt], [1], arithmetic)
    assert shortest_time(TINY, [prompt, prompt], [1, 1], arithmetic) < 1.01 * one
    assert shortest_time(TINY, [prompt, prompt[::-1]], [1, 1], arithmetic) == pytest.approx(2 * one)


def test_the_table_compares_medians():
    speeds = {"mixed": {"stepllm": [10, 30, 1000], "peer": [20, 15, 5]}}
    lines = table(speeds, {"mixed": 60}, {"mixed": [60, 40]}, Rates(1e9, 1e9)).splitlines()
    assert lines[-2].split() == ["peer", "15.0", "5.0", "to", "20.0", "2.00x"]
    assert lines[-1].split()[-5:] == ["60.0", "40.0", "to", "60.0", "50%"]
