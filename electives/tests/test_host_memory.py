"""The default cache of a CPU holds a whole context, as far as the memory allows."""

from types import SimpleNamespace

import pytest

from ..stepllm.common import host
from ..stepllm.execution import memory
from .helpers import (
    answers,
    assert_greedy,
    assert_no_memory_held,
    exactly,
    make_llm,
    random_ids,
)
from .test_devices import BLOCK_BYTES


@pytest.mark.filterwarnings("error:there is memory")
def test_default_cache_holds_a_whole_context_but_grows_only_for_running_requests(monkeypatch):
    monkeypatch.setattr(memory, "CPU_CACHE_BYTES", 4 * BLOCK_BYTES)
    llm = make_llm(trace=True)
    assert llm.engine.runner.max_kv_tokens == llm.engine.max_model_len

    def blocks_touched(lengths):
        for seed, length in enumerate(lengths):
            (result,) = llm.generate([random_ids(length, seed)], exactly(2), use_tqdm=False)
        assert_greedy(result)
        return len({b for step in llm.trace for table in step.block_tables.values() for b in table})

    assert blocks_touched([40] * 9) == 4
    assert blocks_touched([150] + [40] * 9) == 10
    llm.engine.scheduler.restart([])
    assert blocks_touched([40] * 9) == 10
    assert_no_memory_held(llm)


def test_default_cache_that_the_memory_cuts_short_is_announced(monkeypatch):
    monkeypatch.setattr(memory, "spare_host_bytes", lambda: 20 * BLOCK_BYTES)
    with pytest.warns(UserWarning, match="only 256 tokens.*1024"):
        llm = make_llm()
    with pytest.raises(ValueError, match="300 tokens.*max_kv_tokens is 256"):
        answers(llm, [[1] * 300], exactly(1))
    assert make_llm(max_kv_tokens=1600).engine.runner.max_kv_tokens == 1600


@pytest.mark.parametrize(
    ("memberships", "files", "spare"),
    [
        (None, {}, 1000),
        ("0::/", {"memory.max": "max"}, 1000),
        ("0::/", {"memory.max": "5000"}, 1000),
        ("0::/", {"memory.max": "700", "memory.stat": "anon 100\nfile 500\nanon_thp 50"}, 600),
        ("0::/pod/box", {"pod/box/memory.max": "800", "pod/memory.max": "300"}, 300),
        (
            "5:cpu:/\n4:memory:/docker/box\n0::/",
            {"memory/memory.limit_in_bytes": "400", "memory/memory.stat": "rss 9\ntotal_rss 50"},
            350,
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, memberships, files, spare):
    for name, text in (files | ({"own": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n", encoding="utf-8")
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert host.spare_host_bytes() == spare
