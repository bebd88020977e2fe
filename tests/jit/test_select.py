import pytest
from torch import nn

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.selection.selectors import select
from tests.jit.zoo import GAN, ZOO, Block, Task, ViT, cheap, fit, stack


@pytest.mark.parametrize(
    ("model", "selector", "expected"),
    [
        (stack(), "", ["model"]),
        (stack(), "*", ["model"]),
        (stack(), None, ["model"]),
        (stack(), "@blocks", ["model.1", "model.2"]),
        (stack(), "*.up", ["model.1.up", "model.2.up"]),
        (stack(1), "@blocks", ["model"]),
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "@blocks", ["model"]),
        (ViT(0), "lay*", ["model.layers.0", "model.layers.1"]),
        (ViT(0), "layers.1.linear*", ["model.layers.1.linear1", "model.layers.1.linear2"]),
        (nn.ModuleDict({"a": Block(), "b": Block()}), "@blocks", ["model.a", "model.b"]),
        (ZOO["resnet"][0](0).model, "@blocks", ["model.1.0", "model.1.1", "model.2.0", "model.2.1"]),
    ],
)
def test_selectors(model, selector, expected):
    assert [name for name, _ in select(Task(model), selector)] == expected


def test_small_nested_blocks_do_not_displace_their_parents():
    def layer():
        return nn.Sequential(nn.Linear(64, 64), nn.ModuleList([Block(), Block()]))

    assert [name for name, _ in select(Task(nn.Sequential(layer(), layer())), "@blocks")] == ["model.0", "model.1"]


def test_several_children_are_each_an_inner_module():
    assert [name for name, _ in select(GAN(0), "")] == ["generator", "critic"]
    assert [name for name, _ in select(GAN(0), "critic")] == ["critic"]


def test_selector_that_matches_nothing():
    with pytest.raises(ValueError, match=r"'layrs.\*' matches nothing.*1\.up"):
        fit(stack, cheap("layrs.*"))


def test_overlapping_configs():
    with pytest.raises(ValueError, match="overlap"):
        fit(stack, JitTransform([JitConfig("1"), JitConfig("1.up")]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_torch": True, "use_thunder": True}, "use_torch and use_thunder"),
        ({"on_error": "ignore"}, "'eager' or 'raise'"),
        ({"torch_kwargs": {"dinamic": True}}, "dinamic"),
        ({"torch_kwargs": {"mode": "fastest"}}, "fastest"),
        ({"torch_kwargs": {"backend": "nowhere"}}, "nowhere"),
        ({"use_thunder": True, "thunder_kwargs": {"executors": ["nowhere"]}}, "nowhere"),
    ],
)
def test_wrong_configs_stop_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        JitTransform(JitConfig(**options))


def test_option_of_another_backend_warns():
    with pytest.warns(UserWarning, match="ignores profile_thunder"):
        JitTransform(JitConfig(profile_thunder=True))
