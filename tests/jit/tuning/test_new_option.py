"""An option is one new file."""

import sys

import pytest

from lit_jit.jit.tuning import options
from lit_jit.jit.tuning.options.base import DEFAULT_COMPILER
from tests.helpers import assert_same_state
from tests.jit.tuning.script import outcomes, train, tuned

FILE = """
import torch

from lit_jit.jit.measure.sizes import batch_tensors
from lit_jit.jit.tuning.options.base import Need, Option


def scale_inputs(graph):
    for node in graph.graph.find_nodes(op="call_function", target=torch.conv2d):
        with graph.graph.inserting_before(node):
            node.update_arg(0, graph.graph.call_function(torch.mul, (node.args[0], FACTOR)))
    graph.recompile()


IMAGES = Need(lambda run: batch_tensors(run.batch)[0].dim() == DIMENSIONS, "the batch holds no images")
SCALED = Option("scaled inputs", 45, [IMAGES], refines=True, rewrite=scale_inputs)
"""
WINS = {
    "heap kept": 0.9,
    "blocks": 0.8,
    "scaled inputs": 0.5,
    "whole step": 9,
    "fused optimizer": 2,
    "channels_last": 2,
}
PLAN = "blocks + scaled inputs + heap kept"


@pytest.fixture
def add_option(tmp_path, monkeypatch):
    def add(factor=1.0, dimensions=4):
        (tmp_path / "scaled.py").write_text(FILE.replace("FACTOR", str(factor)).replace("DIMENSIONS", str(dimensions)))
        monkeypatch.setattr(options, "__path__", [*options.__path__, str(tmp_path)])
        options.all_options.cache_clear()

    yield add
    sys.modules.pop(f"{options.__name__}.scaled", None)
    options.all_options.cache_clear()


def test_it_is_searched_named_and_remembered(add_option):
    add_option()
    clock, transform = tuned(WINS, cache_dir="cache")
    assert_same_state(train(clock, transform), train())
    assert outcomes(transform)[PLAN] == "chosen"
    assert transform.report.plan == PLAN
    for settings in ({"cache_dir": "cache"}, {"tune": PLAN}):
        clock, transform = tuned(WINS, **settings)
        train(clock, transform, batches=2)
        assert clock.plans == [PLAN, PLAN]
        assert transform.report.compiled_steps == 2


def test_it_is_checked_before_it_trains(add_option):
    add_option(factor=1.1)
    clock, transform = tuned(WINS)
    assert_same_state(train(clock, transform), train())
    assert outcomes(transform)[PLAN].startswith("dropped: it is wrong")


@pytest.mark.full
def test_it_is_left_out_where_its_need_fails(add_option):
    add_option(dimensions=2)
    clock, transform = tuned(WINS)
    train(clock, transform)
    assert transform.report.plan == "blocks + heap kept"
    assert PLAN not in clock.plans


def test_every_option_is_declared_so_that_it_takes_effect():
    found = options.all_options()
    assert len({option.name for option in found}) == len(found)
    for option in found:
        only_sets_inductor = option.inductor and not option.runtime
        assert option.refines or not (
            (option.rewrite and not option.runtime) or only_sets_inductor or option.backend
        ), option.name
        assert DEFAULT_COMPILER in option.needs or not only_sets_inductor, option.name
