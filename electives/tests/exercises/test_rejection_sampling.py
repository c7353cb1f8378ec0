import numpy as np
import torch

from ...stepllm.speculation.speculative import rejection_sample
from ..helpers import SEED

VOCAB, TRIES = 700, 100


def outcomes(*cases):
    """The tokens that each case (p, q, draft) ends in, when many of each share one batch."""
    p, q = torch.zeros(2, len(cases), VOCAB)
    for row, (wanted, offered, _) in enumerate(cases):
        p[row, list(wanted)] = torch.tensor(list(wanted.values()))
        q[row, list(offered)] = torch.tensor(list(offered.values()))
    drafts = torch.tensor([draft for _, _, draft in cases] * TRIES)
    generators = np.random.default_rng(SEED).spawn(len(drafts))
    tokens = rejection_sample(p.repeat(TRIES, 1), q.repeat(TRIES, 1), drafts, generators)
    assert tokens.shape == drafts.shape and not tokens.is_floating_point()
    return [set(column) for column in tokens.view(TRIES, -1).T.tolist()]


def test_a_draft_that_is_wanted_at_least_as_often_as_it_is_offered_always_stays():
    assert outcomes(
        ({0: 0.25, 5: 0.75}, {0: 0.25, 9: 0.75}, 0),
        ({3: 0.02, 5: 0.98}, {3: 0.01, 9: 0.99}, 3),
        ({699: 1.0}, {699: 1.0}, 699),
    ) == [{0}, {3}, {699}]


def test_a_rejected_draft_gives_way_only_to_tokens_that_are_offered_too_seldom():
    assert outcomes(
        ({0: 0.5, 1: 0.5}, {1: 0.5, 2: 0.5}, 2),
        ({600: 0.1, 7: 0.9}, {601: 0.1, 7: 0.9}, 601),
        ({4: 0.5, 690: 0.5}, {5: 1.0}, 5),
        ({1: 0.25, 2: 0.5, 300: 0.25}, {1: 0.5, 2: 0.5}, 1),  # this one stays half of the time
    ) == [{0}, {600}, {4, 690}, {1, 300}]


def test_only_the_rows_with_no_shortfall_draw_from_p():
    assert outcomes(
        ({1: 0.5, 400: 0.5}, {1: 0.5, 2: 0.5}, 2),
        ({1: 0.5, 400: 0.5}, {1: 0.5, 2: 1e-9, 400: 0.5}, 2),
        ({650: 1.0}, {0: 1e-9, 650: 1.0}, 0),
    ) == [{400}, {1, 400}, {650}]
