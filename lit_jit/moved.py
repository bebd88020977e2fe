"""Keeps the import paths of modules that have moved since a release, because pickles name classes by them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each present module, with the names that its content had in `lit_jit.data` or `lit_jit.lm` until 0.3.0.
_ONCE_NAMED = {
    "data.diagnostics.notices": "notices unused",
    "data.diagnostics.preview": "preview",
    "data.encoding.tokens": "tokens",
    "data.encoding.vocabulary": "escaping vocabulary",
    "data.hf_datamodule": "padding",
    "data.packing.batches": "packing.dataset",
    "data.packing.schedule": "packing.cycle",
    "data.prepare.prepared": "prepared",
    "data.prepare.preparing": "parts preparing",
    "data.prepare.store": "store",
    "data.prepare.tokenizing": "cache tokenizing",
    "data.stream": "stream_loader",
    "lm.attention.probe": "packing_check probe",
    "lm.loss.averaging": "averaging",
    "lm.loss.head": "head",
    "lm.loss.reference": "reference",
    "lm.scoring": "evaluation",
    "lm.weights.precision": "precision",
}
_PRESENT_NAMES = {
    f"lit_jit.{present.partition('.')[0]}.{name}": f"lit_jit.{present}"
    for present, names in _ONCE_NAMED.items()
    for name in names.split()
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _PRESENT_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_PRESENT_NAMES[module.__name__])
