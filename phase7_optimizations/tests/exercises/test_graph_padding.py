import pytest
import torch

from ...stepllm.execution.cuda_graph import pad_into, pick_bucket, static_buffers
from ...stepllm.model.batch import Batch, indices

SCRATCH, SCRATCH_SLOT = 9, 36


def test_any_list_of_buckets_will_do():
    sizes = [pick_bucket([3, 5, 6], count) for count in range(1, 9)]
    assert sizes == [3, 3, 3, 5, 5, 6, None, None]


@pytest.mark.parametrize(("count", "size"), [(3, 6), (3, 8), (1, 1), (4, 4), (1, 4)])
@pytest.mark.parametrize("width", [2, 5])
def test_the_recorded_rows_hold_the_batch_then_padding_and_nothing_older(count, size, width):
    buffers = static_buffers(size, torch.empty(8, 5, dtype=torch.int32))
    recorded = Batch(**vars(buffers))  # the same tensors, as a graph holds them
    for name in "token_ids", "positions", "slots", "seq_lens", "block_tables":
        getattr(buffers, name).fill_(77)
    tables = [[3, 8, 1, 1, 2], [0, 0, 0, 0, 0], [5, 7, 0, 2, 3], [4, 0, 6, 6, 1]]
    tables = [table[:width] for table in tables[:count]]
    batch = Batch(
        token_ids=indices([50, 0, 52, 53][:count]),
        positions=indices([6, 0, 4, 2][:count]),
        query_starts=torch.arange(count + 1),
        logit_rows=torch.arange(count),
        slots=indices([34, 0, 28, 18][:count]),
        seq_lens=indices([7, 1, 5, 3][:count]),
        block_tables=indices(tables).int(),
    )
    pad_into(buffers, batch, SCRATCH, 4)
    spare = size - count
    assert recorded.token_ids.tolist() == [50, 0, 52, 53][:count] + [0] * spare
    assert recorded.positions.tolist() == [6, 0, 4, 2][:count] + [0] * spare
    assert recorded.slots.tolist() == [34, 0, 28, 18][:count] + [SCRATCH_SLOT] * spare
    assert recorded.seq_lens.tolist() == [7, 1, 5, 3][:count] + [1] * spare
    assert recorded.block_tables[:count].tolist() == [t + [SCRATCH] * (5 - width) for t in tables]
    assert recorded.block_tables[count:].tolist() == [[SCRATCH] * 5] * spare
    assert recorded.query_starts.tolist() == list(range(size + 1))
