"""Reads all that a data set reaches: to see whether workers can copy it, whether it has changed, and its generators.

It is pickled into a checksum. The user's own functions and classes count with the globals and closures that they name.
"""

import dis
import io
import os
import pickle
import random
import sys
import sysconfig
import threading
import types
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lit_jit.jit.errors import brief

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
_MOST_BYTES = 2**27  # of arrays. Beyond that, starting workers again is quicker than reading on.
_CHANGE_WITH_EACH_STEP = {"global_step", "lightning_module"}
_HOLD_NO_DATA = ("multiprocessing", "loguru", "rich")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED = type(cache(len))
_CODE = types.FunctionType | type | staticmethod | classmethod | property | cached_property | _CACHED


class Uncopyable(Exception):
    """Why workers could not be trusted with the data set."""


@dataclass(frozen=True)
class Snapshot:
    """
    Attributes:
        of_data: The checksum of the data set, `collate_fn` and environment. A generator's state is no part of it.
        with_sampler: The same, with the sampler.
        is_whole: Whether any change to the data would show.
        size: Bytes of Python objects, which a forked worker comes to copy.
    """

    of_data: int
    with_sampler: int
    is_whole: bool
    size: int
    generators: list[Generator]


def take_snapshot(loader: DataLoader) -> Snapshot:
    """Raises `Uncopyable`."""
    checksum = _Checksum()
    reader = _Reader(checksum)
    try:
        reader.dump((loader.dataset, loader.collate_fn, dict(os.environ)))
        of_data = checksum.value
        is_whole = reader.is_whole
        reader.dump((loader.sampler, loader.batch_sampler))
        if reader.has_trainer and reader.names & _CHANGE_WITH_EACH_STEP:
            raise Uncopyable("the loader's code follows the Trainer's steps, and workers would be behind")
    except Uncopyable:
        raise
    except Exception as error:
        raise Uncopyable(f"the data set holds something that workers cannot share ({brief(error)})") from error
    return Snapshot(of_data, checksum.value, is_whole, checksum.size, list(reader.generators.values()))


def generators_of_modules() -> list[Generator]:
    """Those at the top of any module, since a library's function may draw from one."""
    found: dict[int, Generator] = {}
    for module in list(sys.modules.values()):
        values = list(vars(module).values()) if type(module) is types.ModuleType else []
        if any(map(_is_generator, set(map(type, values)))):
            found |= {id(value): value for value in values if issubclass(type(value), Generator)}
    return list(found.values())


@cache
def _is_generator(kind: type) -> bool:
    return issubclass(kind, Generator)


class _Checksum:
    def __init__(self) -> None:
        self.value = 0
        self.size = 0

    def write(self, data: bytes) -> None:
        self.value = zlib.crc32(data, self.value)
        self.size += memoryview(data).nbytes


class _Reader(pickle.Pickler):
    """Nothing is ever unpickled, so an object is simply replaced by whatever describes it."""

    def __init__(self, checksum: _Checksum) -> None:
        super().__init__(checksum, pickle.HIGHEST_PROTOCOL)
        self.generators: dict[int, Generator] = {}
        self.is_whole = True
        self.has_trainer = False
        self.names: set[str] = set()  # that the functions mention
        self._bytes = 0

    def reducer_override(self, value: object) -> tuple:
        description = NotImplemented if value is object else self._describe(value)
        # As the state, it comes after the object has been noted, so cycles end.
        return NotImplemented if description is NotImplemented else (object, (), [description])

    def _describe(self, value: object) -> object:
        if isinstance(value, Generator):
            self.generators[id(value)] = value
            return None
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, value.dtype.str, self._contents(value)
        if isinstance(value, types.FunctionType):
            self.names.update(value.__code__.co_names)
        if isinstance(value, _CODE | types.ModuleType | types.BuiltinFunctionType):
            return _code(value)
        bases = _base_names(type(value))  # type: ignore[arg-type]
        if "LightningModule" in bases:
            raise Uncopyable("the data set or its collate_fn refers to the model, whose changes workers would not see")
        if "Trainer" in bases:
            self.has_trainer = True
            self.is_whole = False
            return None
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise Uncopyable("the data set holds an open file, whose position all workers would share")
        package = type(value).__module__.partition(".")[0]
        if isinstance(value, _LOCKS) or package in _HOLD_NO_DATA:
            return None
        if "BasicTransform" in bases:  # albumentations keeps the last draw of each transform
            return type(value), vars(value) | {"params": None}
        if isinstance(value, Dataset) and not isinstance(value, dict | list):  # its own pickle may hide an open file
            return type(value), object.__getstate__(value)
        return NotImplemented

    def _tensor(self, tensor: Tensor) -> object:
        if tensor.requires_grad and tensor.grad is not None:
            raise Uncopyable("the data set holds weights that are being trained")
        if not tensor.is_cpu:
            raise Uncopyable("the data set holds tensors on a device")
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            self.is_whole = False
            return None
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        start = tensor.storage_offset() * tensor.element_size()
        own = memory[start : start + tensor.nbytes] if tensor.is_contiguous() else memory
        return tuple(tensor.shape), str(tensor.dtype), self._contents(own)

    def _contents(self, array: np.ndarray) -> int | None:
        if self._bytes + array.nbytes > _MOST_BYTES:
            self.is_whole = False
            return None
        self._bytes += array.nbytes
        return zlib.crc32(array.tobytes())


@cache
def _base_names(kind: type) -> frozenset[str]:
    """Each of Lightning's two packages has its own classes."""
    return frozenset(base.__name__ for base in kind.__mro__)


def _code(code: object) -> object:
    if isinstance(code, property):
        return code.fget
    if isinstance(code, cached_property):
        return code.func
    if isinstance(code, _CACHED):  # each worker would have to fill its own
        return code.__wrapped__, code.cache_info().currsize
    if isinstance(code, staticmethod | classmethod):
        return code.__func__
    if isinstance(code, types.BuiltinFunctionType):
        return code.__qualname__, code.__self__
    if isinstance(code, types.FunctionType):
        return hash(code.__code__), list(_captured(code)), list(_globals(code))
    if isinstance(code, type):
        return code.__qualname__, code.__bases__, list(_class_attributes(code))
    return getattr(code, "__name__", None)


def _captured(function: types.FunctionType) -> Iterator[object]:
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is not set yet
            yield None


def _globals(function: types.FunctionType) -> Iterator[object]:
    if not _is_the_users(function.__globals__.get("__name__", "")):
        return
    reads = [(step.opname, step.argval) for step in _instructions(function.__code__)]
    attributes = sorted({name for kind, name in reads if kind in ("LOAD_ATTR", "LOAD_METHOD")})
    for name in sorted({name for kind, name in reads if kind == "LOAD_GLOBAL"}):
        value = function.__globals__.get(name)
        yield value
        if isinstance(value, types.ModuleType) and _is_the_users(value.__name__):
            yield [vars(value).get(attribute) for attribute in attributes]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _class_attributes(kind: type) -> Iterator[object]:
    """Of a library's class, only its generators and plain settings."""
    if not _is_the_users(kind.__module__):
        values = (value for name, value in vars(kind).items() if not name.startswith("__"))
        yield from (value for value in values if issubclass(type(value), Generator | int | float | str))
        return
    for name, value in vars(kind).items():
        if isinstance(value, _CODE) or not name.startswith(("__", "_abc_")):
            yield value


def _is_the_users(module: str) -> bool:
    """As opposed to Python's own and installed packages."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return bool(file) and not is_installed and module.partition(".")[0] != "lit_jit"
