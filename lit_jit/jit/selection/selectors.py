"""Which modules a selector names, and which of them can share one compile."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from lit_jit.jit.errors import JitConfigError

Named = list[tuple[str, nn.Module]]

AUTO = "@auto"
STEP = "@step"

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# Nested blocks stand in for their parents only if they leave little of the parents uncompiled.
_MIN_COVER = 2 / 3


class NothingToCompile(JitConfigError):
    """The LightningModule holds no module that a selector could name."""


def nothing_to_compile(pl_module: nn.Module) -> str:
    return (
        f"{type(pl_module).__name__} has no submodule to compile. Set module_selector='@step', or keep the network at "
        "`self.model` or `self.module`, built in __init__ or configure_model."
    )


def select(pl_module: nn.Module, selector: str | None) -> Named:
    """The modules that `selector` names, each once, with their paths from `pl_module`.

    "@auto" and "@step" start from the blocks.
    """
    inner = inner_modules(pl_module)
    if not inner:
        raise NothingToCompile(nothing_to_compile(pl_module))
    if selector in ("", "*", None):
        found = inner
    elif selector in ("@blocks", AUTO, STEP):
        found = [block for name, module in inner for block in blocks_or_whole(name, module)]
        if not found:
            raise NothingToCompile(nothing_to_compile(pl_module))
    else:
        # With several inner modules, users also name one of them: "generator", "encoder.layers.*".
        found = _follow(inner, str(selector)) or _follow([("", pl_module)], str(selector))
    found = _each_once(_callable(found))
    if not found:
        paths = [path for _, module in inner for path, _ in module.named_modules() if path and path.count(".") < 2]
        raise JitConfigError(
            f"module_selector={selector!r} matches nothing in {', '.join(name for name, _ in inner)}. "
            f"Use '@auto', '@step', '@blocks', '' for all of it, or one of its paths: "
            f"{', '.join(paths[:12]) or '(it has no children)'}."
        )
    return found


def blocks_or_whole(name: str, module: nn.Module) -> Named:
    return _callable(_blocks(name, module) or [(name, module)])


def structure(module: nn.Module) -> tuple:
    """Equal for modules that one graph is likely to serve. Dynamo's guards still have the last word."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return (
        type(module),
        module.extra_repr(),
        tuple((name, None if nn.parameter.is_lazy(t) else (t.shape, t.dtype)) for name, t in tensors),
        tuple((name, structure(child)) for name, child in module.named_children()),
    )


def has_single_network(pl_module: nn.Module) -> bool:
    return any(isinstance(getattr(pl_module, name, None), nn.Module) for name in ("module", "model"))


def inner_modules(pl_module: nn.Module) -> Named:
    for name in ("module", "model"):
        if isinstance(module := getattr(pl_module, name, None), nn.Module):
            return [(name, module)]
    return [(name, child) for name, child in pl_module.named_children() if size([child])]


def _each_once(found: Named) -> Named:
    """A module that is reached by several paths keeps the first of them, at the place of the last."""
    from_the_end = {id(module): (name, module) for name, module in reversed(found)}
    return list(reversed(from_the_end.values()))


def _children(name: str, module: nn.Module) -> Named:
    return [(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]


def _follow(found: Named, path: str) -> Named:
    for pattern in path.split("."):
        children = [child for name, module in found for child in _children(name, _unwrapped(module))]
        found = [(name, child) for name, child in children if fnmatchcase(name.rpartition(".")[2], pattern)]
    return found


def _unwrapped(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)  # a selector reads the same through torch.compile's wrapper


def _callable(found: Named) -> Named:
    """Nobody calls a ModuleList, so it stands for its members."""
    result: Named = []
    for name, module in found:
        result += [(name, module)] if is_callable(module) else _callable(_children(name, module))
    return result


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _blocks(name: str, module: nn.Module) -> Named:
    children = _children(name, module)
    classes = Counter(type(child) for _, child in children if has_layers(child))
    repeated = [
        (path, child)
        for path, child in children
        if isinstance(module, _CONTAINERS) and classes[type(child)] > 1 and has_layers(child)
    ]
    inside = {path: _blocks(path, child) for path, child in children}
    nested = [block for path, _ in repeated for block in inside.pop(path)]
    covers = size(m for _, m in nested) >= _MIN_COVER * size(m for _, m in repeated)
    level = nested if nested and covers and _cost(nested) < _cost(repeated) else repeated
    return level + [block for blocks in inside.values() for block in blocks]


def has_layers(module: nn.Module) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())


def size(modules: Iterable[nn.Module]) -> int:
    return sum(1 if nn.parameter.is_lazy(p) else p.numel() for module in modules for p in module.parameters())


def _cost(blocks: Named) -> int:
    """Layers that the compiler must trace, given that equal blocks share the work."""
    return sum({structure(module): len(list(module.modules())) for _, module in blocks}.values())
