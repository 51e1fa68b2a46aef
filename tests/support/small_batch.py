"""The batch on which every loss has a known value."""

from functools import partial

import fastloss

X = [[3, 1, 0], [2, 2, 1], [1, 2, 2], [0, 3, 1], [-1, 1, 2], [3, 0, 2]]
LABELS = [0, 0, 1, 1, 2, 2]
WEIGHTS = [[2, 1, 0], [0, 1, 1], [-1, 0, 1], [1, -1, 1]]

RESHAPING = {
    "curricularface": partial(fastloss.curricularface, t=0.3),
    "circle_softmax": fastloss.circle_softmax,
    "sphereface2": partial(fastloss.sphereface2, bias=-10.0),
    "inter_top_k": partial(fastloss.arcface, hard_k=1, hard_margin=0.06),
}


def head_function(name):
    """One that needs only x, W and the labels."""
    return RESHAPING.get(name) or getattr(fastloss, name)
