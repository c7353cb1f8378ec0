import pytest

from ...stepllm.kernels.gpu.grid import count_splits, count_tiles


@pytest.mark.parametrize(
    ("queries", "requests", "rows", "fewest", "most"),
    [
        (1, 1, 16, 1, 2),
        (16, 1, 16, 1, 2),
        (17, 1, 16, 2, 3),
        (5, 5, 16, 5, 10),
        (51, 3, 16, 6, 7),  # 17 + 17 + 17 need six tiles, and 16 + 16 + 19 only four
        (1000, 1, 64, 16, 17),
    ],
)
def test_tiles_suffice_for_the_worst_sharing_and_few_are_spare_in_the_best(
    queries, requests, rows, fewest, most
):
    tiles = count_tiles(queries, requests, rows)
    assert fewest <= tiles <= most and tiles == int(tiles)


@pytest.mark.parametrize(
    ("programs", "splits"),
    [(1, 16), (32, 16), (33, 15), (128, 4), (129, 3), (256, 2), (257, 1), (512, 1), (513, 1)],
)
def test_splits_of_a_long_sequence_stop_at_enough_programs_or_at_the_most_allowed(programs, splits):
    assert count_splits(programs, 100_000) == splits


@pytest.mark.parametrize(
    ("longest", "splits"), [(1, 1), (512, 2), (513, 3), (3840, 15), (3841, 16), (4097, 16)]
)
def test_an_empty_gpu_gets_a_split_for_each_piece_that_is_begun(longest, splits):
    assert count_splits(1, longest) == splits
