"""`python -m course masks`. Its figure is a benchmark's, so only its making is tested."""

from course import masks
from course.__main__ import main
from electives.stepllm import LLM


def test_both_engines_do_the_same_work_and_only_one_of_them_masks():
    free, masked = (LLM(attention_backend="reference", trace=True) for _ in range(2))
    masks.one_round(free, masked)
    assert [step.computed for step in free.trace] == [step.computed for step in masked.trace]
    assert free.stats.generated_tokens == masked.stats.generated_tokens > 0
    assert "tokens" in vars(masked.engine.compiler) and "tokens" not in vars(free.engine.compiler)


def test_a_mistake_gets_one_line(capsys):
    for words in ["--rounds", "0"], ["--model", "./no/such/model"]:
        assert main(["masks", *words]) == 1
        assert capsys.readouterr().err.count("\n") == 1
