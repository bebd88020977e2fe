"""The widening by itself, on made-up measurements."""

import copy
import random

import pytest
from torch import nn

from lit_jit.jit.selection.widening import Leftover, Measurement, Scope, Widening, widen

MODEL = nn.ModuleDict({"block": nn.Sequential(nn.Linear(1, 1)), "stem": nn.Linear(1, 1), "head": nn.Linear(1, 1)})
PATHS = {module: path for path, module in MODEL.named_modules()}


def after(before, shares, calls=(), batches_left=100, **scope):
    """`shares` are by path, and None is the step's own code."""
    found = [Leftover(path and MODEL.get_submodule(path), share, bool(path)) for path, share in shares.items()]
    measured = Measurement(found, 1 - sum(shares.values()), list(calls), batches_left)
    usual = {"of_others": set(), "has_step": bool(before.step), "may_widen": True, "may_merge": True}
    return widen(before, measured, Scope(PATHS, {MODEL.block}, **usual | scope))


@pytest.mark.parametrize(
    ("shares", "options", "expected"),
    [
        ({"head": 0.05}, {}, Widening()),
        ({"head": 0.3, "stem": 0.1}, {}, Widening(["stem", "head"])),
        ({"head": 0.3, "stem": 0.1}, {"of_others": {MODEL.stem}}, Widening(["head"])),
        ({"head": 0.3}, {"may_widen": False}, Widening()),
        ({"head": 0.3, None: 0.2}, {}, Widening(["head"], step=True)),
        ({"block.0": 0.9}, {}, Widening(step=True)),
        ({}, {"calls": [100, 100], "batches_left": 10**6}, Widening(step=True, merged=True)),
        ({}, {"calls": [100, 100], "batches_left": 10**6, "may_merge": False}, Widening()),
        ({}, {"calls": [100, 100]}, Widening()),
    ],
)
def test_what_a_measurement_adds(shares, options, expected):
    assert after(Widening(), shares, **options) == expected


def test_a_step_that_takes_in_nothing_more_is_given_up_for_good():
    tried = after(Widening(), {None: 0.4})
    assert tried.step_must_beat == pytest.approx(0.6)
    given_up = after(tried, {None: 0.4})
    assert given_up.step is False
    assert after(given_up, {None: 0.4}, calls=[1, 1], batches_left=10**6) == given_up


@pytest.mark.parametrize("seed", range(20))
def test_it_changes_no_argument_and_comes_to_rest(seed):
    rng = random.Random(seed)
    shares = {path: rng.uniform(0, 0.25) for path in rng.sample([None, "stem", "head", "block.0"], 3)}
    options = {"calls": [10] * rng.randrange(3), "batches_left": rng.choice([10, 10**6])}
    widenings = [Widening()]
    for _ in range(5):
        before = copy.deepcopy(vars(widenings[-1]))
        widenings.append(after(widenings[-1], shares, **options))
        assert vars(widenings[-2]) == before
    assert widenings[-1] == widenings[-2]
