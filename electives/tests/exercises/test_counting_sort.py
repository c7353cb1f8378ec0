import numpy as np
import pytest

from ...stepllm.kernels.cpu import experts
from ..helpers import SEED
from .bounds import checked

sort_tasks = checked(experts.sort_tasks)


def test_experts_rows_follow_each_other_and_an_idle_expert_has_none():
    places, starts = sort_tasks(np.array([[4, 0], [3, 1]], np.int64), 5)
    assert places.tolist() == [[3, 0], [2, 1]]
    assert starts.tolist() == [0, 1, 2, 2, 3, 4]
    assert places.dtype == starts.dtype == np.int64


@pytest.mark.parametrize("shape", [(50, 3), (2, 5), (9, 1), (1, 1)])
@pytest.mark.parametrize("busy", [[0, 1, 4, 7], [2, 3, 5], [6]])
def test_each_task_gets_a_row_of_its_own_among_its_experts(shape, busy):
    chosen = np.random.default_rng(SEED).choice(np.array(busy, np.int64), shape)
    given = chosen.copy()
    places, starts = sort_tasks(given, 8)
    assert places.shape == shape and given.tolist() == chosen.tolist()
    assert starts.tolist() == [(chosen < expert).sum() for expert in range(9)]
    for expert in busy:
        assert sorted(places[chosen == expert]) == list(range(starts[expert], starts[expert + 1]))
