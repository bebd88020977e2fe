"""Switches a model's dropout off. Evaluation mode would also switch off activation checkpointing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from lit_jit.swap import replaced

Rate = tuple[object, str]  # its owner and its name
_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def dropout_rates(model: nn.Module) -> list[Rate]:
    """Those above 0. transformers keeps them in layers, in its modules' attributes and in configs."""
    rates: list[Rate] = [(layer, "p") for layer in model.modules() if isinstance(layer, _LAYERS) and layer.p]
    configs = {id(module.config): module.config for module in model.modules() if "config" in vars(module)}
    for owner in (*model.modules(), *configs.values()):
        names = [name for name, value in vars(owner).items() if type(value) is float and value > 0]
        rates += [(owner, name) for name in names if "drop" in name or "jitter_noise" in name]
    return rates


@contextmanager
def at_zero(rates: list[Rate]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name in rates:
            stack.enter_context(replaced(owner, name, 0.0))
        yield
