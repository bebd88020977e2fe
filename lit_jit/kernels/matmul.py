"""Sends each fp32 product to the faster of two libraries: torch's BLAS, or the oneDNN that torch also ships.

On AMD's CPUs with AVX-512, MKL uses only half of each vector. For small matrices it wins everywhere.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from lit_jit.kernels.override import Kernel, Override
from lit_jit.tolerances import MATMUL, distance

Product = Callable[[], Tensor]
Kind = tuple[str, int, int, int]  # the operator with its operands' layouts, and the bits of its three sizes

_LEAST_WORK = 2**20  # multiplications. Calling oneDNN takes as long as a smaller product does.
_MUST_GAIN = 1.1
_FAR_FASTER = 1.3
_REPEATS = 3
_LONG = 0.01  # seconds
ALL_TO_ONEDNN = {"mm nt 10 10 10": True}  # as `choices`, it is the nearest kind to any
clock = time.perf_counter


def has_onednn() -> bool:
    is_built = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_built and bool(torch.backends.mkldnn.enabled)


class FastMatmul(Override):
    """Products of about the same sizes and the same layout are one kind, and go the same way.

    Attributes:
        choices: For each kind that was timed, whether oneDNN was faster. These are plain values, to be stored.
        may_measure: Whether a new kind is timed. Otherwise it goes the way of the nearest one that was.
    """

    def __init__(self, choices: dict[str, bool]) -> None:
        super().__init__({"mm": self._mm, "mm.out": self._mm, "addmm": self._addmm, "addmm.out": self._addmm})
        self.choices = choices
        self.may_measure = True
        self._ways: dict[Kind, bool] = {}

    def _mm(self, original: Kernel, left: Tensor, right: Tensor, **options: Tensor) -> Tensor:
        return self._multiply(partial(original, left, right, **options), left, right, None, options.get("out"))

    def _addmm(self, original: Kernel, bias: Tensor, left: Tensor, right: Tensor, **options: Tensor) -> Tensor:
        usual = partial(original, bias, left, right, **options)
        is_scaled = options.get("alpha", 1) != 1 or options.get("beta", 1) != 1
        if is_scaled or bias.dtype != torch.float32 or bias.shape != right.shape[1:]:
            return usual()
        return self._multiply(usual, left, right, bias, options.get("out"))

    def _multiply(self, usual: Product, left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        if not _suits(left, right) or (out is not None and not _can_take(out, left, right, bias)):
            return usual()
        other = partial(_by_onednn, left, right, bias, out)
        form = f"{'mm' if bias is None else 'addmm'}{'' if out is None else '.out'} {_layout(left)}{_layout(right)}"
        kind = (form, len(left).bit_length(), len(right).bit_length(), right.shape[1].bit_length())
        if kind not in self._ways:
            self._ways[kind] = self._choose(kind, usual, other)
        return other() if self._ways[kind] else usual()

    def _choose(self, kind: Kind, usual: Product, other: Product) -> bool:
        name = " ".join(map(str, kind))
        if name not in self.choices and self.may_measure:
            self.choices[name] = _is_faster(other, usual)
        nearest = min(sorted(self.choices), key=partial(_apart, name), default=None)
        return nearest is not None and self.choices[nearest]


@cache
def is_onednn_far_faster() -> bool:
    """Whether torch's BLAS leaves a good part of this CPU unused. It draws no random numbers."""
    left = torch.ones(512, 512)
    right = torch.ones(512, 512).t()
    ways = (partial(torch.mm, left, right), partial(_by_onednn, left, right, None, None))
    rounds = [[_timed(way)[0] for way in ways] for _ in range(4 * _REPEATS)]
    usual, onednn = map(min, zip(*rounds, strict=True))
    return usual > _FAR_FASTER * onednn


_OF_THE_PROCESS: dict[str, bool] = {}


def fast_products(device: torch.device) -> AbstractContextManager[None]:
    """For work that no resumed run has to repeat bit for bit, such as scoring."""
    if torch.compiler.is_compiling() or device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        return nullcontext()
    return _with_the_choices_of_the_process() if has_onednn() else nullcontext()


@contextmanager
def _with_the_choices_of_the_process() -> Iterator[None]:
    kernels = FastMatmul(_OF_THE_PROCESS)
    try:
        with kernels.active():
            yield
    finally:
        kernels.remove()


def _suits(left: Tensor, right: Tensor) -> bool:
    if left.dim() != 2 or right.dim() != 2 or left.numel() * right.shape[1] < _LEAST_WORK:
        return False
    return left.dtype == right.dtype == torch.float32 and left.shape[1] == len(right)


def _can_take(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    """Resizing and refusing are left to torch. So is a result that overwrites an operand, which cannot be repeated."""
    operands = [tensor.untyped_storage().data_ptr() for tensor in (left, right, bias) if tensor is not None]
    fits = out.dtype == torch.float32 and out.shape == (len(left), right.shape[1])
    return fits and out.untyped_storage().data_ptr() not in operands


def _layout(matrix: Tensor) -> str:
    return "n" if matrix.stride(1) == 1 else "t"


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    # With gaps or repeats in its memory, oneDNN would take a slow reference kernel.
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    bias = None if bias is None else bias.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, weight, bias, "none", [], "")  # noqa: SLF001
    return product if out is None else out.copy_(product)


def _is_faster(other: Product, usual: Product) -> bool:
    """It must also be right. A large product is repeated only once, and only if oneDNN seems to win."""
    try:
        theirs, expected = _timed(usual)
        ours, actual = _timed(other)
    except RuntimeError:
        return False
    if distance(actual, expected) > MATMUL:
        return False
    repeats = _REPEATS if theirs < _LONG else int(ours < theirs)  # the first run also builds oneDNN's kernel
    for _ in range(repeats):
        theirs = min(theirs, _timed(usual)[0])
        ours = min(ours, _timed(other)[0])
    return theirs > _MUST_GAIN * ours


def _timed(product: Product) -> tuple[float, Tensor]:
    """With some rows of the result. Two whole ones could be a step's peak in memory."""
    start = clock()
    result = product()
    return clock() - start, result[::7].clone()


def _apart(name: str, other: str) -> int:
    """Another operator or layout counts as much as a size that is four times as large."""
    pairs = zip(name.split(), other.split(), strict=False)
    return sum(abs(int(a) - int(b)) if a.isdecimal() and b.isdecimal() else 2 * (a != b) for a, b in pairs)
