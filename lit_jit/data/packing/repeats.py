"""Spreads the copies of a repeated example over the epoch.

In a tree a copy costs no tokens, so all would land in one row. That step's mean would then cancel the oversampling.
"""

import random

import numpy as np

from lit_jit.data.packing.best_fit import Bundle, best_fit
from lit_jit.data.packing.rows import PrefixTree


def first_copies(tree: PrefixTree) -> np.ndarray:
    """The place of each distinct example. Its copies follow it directly."""
    equals_previous = (tree.common[1:] == tree.lengths[1:]) & (tree.common[1:] == tree.lengths[:-1])
    return np.flatnonzero(np.concatenate([[True], ~equals_previous]))


def spread_bundles(tree: PrefixTree, row_length: int, rng: random.Random) -> list[Bundle]:
    """Rows that each hold about as many examples as they would with no copies in the data.

    Copies go in rounds. A round is a tree of the examples that have copies left, and takes as many of each as make it
    as dense in examples as the rest. The rounds' branches are then mixed at random.
    """
    next_copy = first_copies(tree)
    if len(next_copy) == len(tree.order):
        return tree.bundles(row_length, rng)
    ends = np.append(next_copy[1:], len(tree.order))
    distinct = tree.subtree(next_copy)
    trunk = min(distinct.trunk, int(distinct.lengths.min()) - 1)
    usual_tokens = None  # an example's
    mixed: list[Bundle] = []
    while len(next_copy):
        branches = distinct.branches(trunk, row_length, rng)
        tokens = sum(branch.length - trunk for branch in branches) / len(next_copy)
        usual_tokens = usual_tokens or tokens
        at_once = max(round(tokens / usual_tokens), 1)
        while np.all(next_copy < ends):
            mixed += _round(branches, next_copy.tolist(), np.minimum(next_copy + at_once, ends).tolist())
            next_copy = next_copy + at_once
        left = np.flatnonzero(next_copy < ends)
        next_copy = next_copy[left]
        ends = ends[left]
        distinct = distinct.subtree(left) if len(left) else distinct
    return best_fit(mixed, row_length, trunk, rng)


def _round(branches: list[Bundle], starts: list[int], ends: list[int]) -> list[Bundle]:
    return [
        Bundle(branch.length, [place for member in branch.members for place in range(starts[member], ends[member])])
        for branch in branches
    ]
