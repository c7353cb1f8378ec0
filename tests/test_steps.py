"""Every chapter's step is an engine that runs, and its tests need what the chapter adds.

`make test` imports all the steps into this one process. The slow tests give each a pytest run.
"""

from importlib import import_module

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from course.checkout import standalone
from course.engines import import_engine
from course.grade.runner import Runner
from course.steps import all_steps

STEPS = all_steps()
PROMPTS = ["Once upon a time", "Tell me a story about a fox", "The panda said 你好"]
CPU_SECONDS = 1200

# One worker takes them all, so that steps with the same kernels compile them once.
pytestmark = pytest.mark.xdist_group("steps")


def each(steps):
    return pytest.mark.parametrize("step", steps, ids=lambda step: step.name)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(tmp_path_factory.mktemp("steps"), memory_mib=16_384, may_skip=True)


@pytest.fixture(scope="module")
def expected():
    """The prompts' tokens, and each with its greedy answer, from `transformers`."""
    folder = STEPS[-1].phase.engine / "tiny"
    prompts = AutoTokenizer.from_pretrained(folder)(PROMPTS)["input_ids"]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    settings = {"do_sample": False, "max_new_tokens": 24, "pad_token_id": 0}
    texts = [oracle.generate(torch.tensor([ids]), **settings)[0].tolist() for ids in prompts]
    return prompts, texts


def has_cpu_kernels(step):
    return any(b"import numba" in text or b"from numba" in text for text in step.files().values())


def greedy_texts(stepllm, prompts, lengths, **options):
    if not hasattr(stepllm, "LLM"):
        model, texts = stepllm.load_model(), [list(ids) for ids in prompts]
        for ids, length in zip(texts, lengths, strict=True):
            while len(ids) < length:
                ids.append(int(model(torch.tensor(ids))[-1].argmax()))
        return texts
    cold = {"temperature": 0} if hasattr(stepllm.SamplingParams, "temperature") else {}
    params = stepllm.SamplingParams(max_tokens=24, **cold)
    results = stepllm.LLM("tiny", **options).generate(prompts, params)
    return [result.prompt_token_ids + result.outputs[0].token_ids for result in results]


@each(STEPS)
def test_step_imports_and_gives_the_tokens_of_transformers(step, expected):
    stepllm, (prompts, texts) = import_engine(step), expected
    for name in step.files():
        # Triton exists only for Linux, and __main__.py would run.
        if name.startswith("stepllm/") and name.endswith(".py") and "/gpu/" not in name:
            module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            if not module.endswith("__main__"):
                import_module(module.replace("stepllm", stepllm.__name__, 1))
    assert [stepllm.Tokenizer.load(stepllm.TINY).encode(text) for text in PROMPTS] == prompts
    if hasattr(stepllm, "load_model"):  # the first steps have no whole model yet
        options = {"attention_backend": "reference"} if has_cpu_kernels(step) else {}
        assert greedy_texts(stepllm, prompts, map(len, texts), **options) == texts


@pytest.mark.slow
@each(list(filter(has_cpu_kernels, STEPS)))
def test_step_gives_the_same_tokens_with_its_compiled_kernels(step, expected):
    prompts, texts = expected
    assert greedy_texts(import_engine(step), prompts, map(len, texts)) == texts


@pytest.mark.slow
@each(STEPS[1:])
def test_chapters_tests_fail_on_the_step_before(step, runner):
    engine = {name: text for name, text in step.before().items() if name.startswith("stepllm/")}
    tests = {name: text for name, text in step.files().items() if name.startswith("tests/")}
    failure = runner.run(standalone(engine | tests), [step.chapter.test_file], CPU_SECONDS)
    assert "did not pass" in failure or "could not be imported" in failure


@pytest.mark.slow
@each([step for step in STEPS if not step.is_last])  # pytest finds a last step's tests by itself
def test_step_passes_its_own_tests_and_those_of_all_chapters_before_it(step, runner):
    files = standalone(step.files())
    tests = [name.removeprefix("tests/") for name in files if name.startswith("tests/test_")]
    assert runner.run(files, tests, CPU_SECONDS) is None
