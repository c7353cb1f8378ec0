"""Ranks that `torchrun` starts, as it does on several machines."""

import json
import socket

import pytest

from ..stepllm import LLM
from .test_tensor_parallel import PLAIN, needs_ranks, python, tokens_of_one_rank, write_script


@needs_ranks
def test_two_torchrun_nodes_give_the_tokens_of_one_and_both_exit_cleanly(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = "--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"
    torchrun, script = ("-m", "torch.distributed.run", "--nnodes=2"), write_script(tmp_path)
    with (
        python(*torchrun, *address, "--node-rank=0", script) as first,
        python(*torchrun, *address, "--node-rank=1", script) as second,
    ):
        assert json.loads(first.communicate(timeout=180)[0]) == tokens_of_one_rank()
        assert second.communicate(timeout=60)[0] == ""
    assert first.returncode == second.returncode == 0


@needs_ranks
def test_a_size_other_than_torchruns_is_refused(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="is 2, but torchrun started 4"):
        LLM(tensor_parallel_size=2, **PLAIN)
