"""Random inputs, which the environment variable STEPLLM_SEED varies."""

import os

from .. import helpers

SEED = int(os.environ.get("STEPLLM_SEED", 0))


def random_tensor(*shape, seed=0):
    return helpers.random_tensor(*shape, seed=SEED + seed)
