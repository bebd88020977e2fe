"""From the last hidden states to what an objective needs, without all logits in memory at once.

Many logits would take 12 bytes each. The model then runs with a stand-in for its head, which takes the hidden states,
and shows what the model does to logits afterwards.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from typing_extensions import override

from lit_jit.lm.internals import has_hooks
from lit_jit.lm.weights.added_tokens import name_of

MOST_LOGITS = 1 << 25  # that exist at once
_SMALL = 2.0**-10
_HUGE = 2.0**40

OfLogits = Callable[[Tensor, Tensor], Tensor]  # from some targets' fp32 logits and ids, to a value for each


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else self.cap * torch.tanh(scaled / self.cap)

    @staticmethod
    def fitted(ramp: Tensor, result: Tensor) -> "LogitTransform | None":
        """None if it is no scale and soft cap."""
        if result.shape != ramp.shape:
            return None
        small, huge = result.flatten()[:2].tolist()
        scale = small / _SMALL
        tail = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, huge if huge < 0.5 * scale * _HUGE else None)
        return tail if torch.allclose(tail(ramp), result.float(), rtol=1e-5, atol=1e-5) else None


Tail = LogitTransform  # its name in a model that 0.3.0 pickled


class Predictions(ABC):
    """Of a batch, with one entry for each of its `targets`."""

    @abstractmethod
    def from_logits(self, function: OfLogits) -> Tensor:
        """The function may be called for a few targets at a time, and again in the backward pass."""

    def log_probs(self) -> Tensor:
        return self.from_logits(lambda logits, targets: -F.cross_entropy(logits, targets, reduction="none"))


@dataclass
class WholeLogits(Predictions):
    logits: Tensor
    targets: Tensor

    @override
    def from_logits(self, function: OfLogits) -> Tensor:
        return function(self.logits.float(), self.targets)


@dataclass
class HiddenStates(Predictions):
    hidden: Tensor
    targets: Tensor
    head: nn.Module
    tail: LogitTransform
    vocab_size: int

    @override
    @torch.compiler.disable  # it would unroll the loop
    def from_logits(self, function: OfLogits) -> Tensor:
        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return function(self.tail(self.head(hidden).float()), targets)

        size = max(MOST_LOGITS // self.vocab_size, 1)
        chunks = zip(self.hidden.split(size), self.targets.split(size), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    @override
    @torch.compiler.disable
    def log_probs(self) -> Tensor:
        head = self.head
        if type(head) is not nn.Linear or head.bias is not None or has_hooks(head):
            return super().log_probs()
        device = self.hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.hidden.dtype
        return _LogProbs.apply(self.hidden.to(dtype), head.weight, self.targets, self.tail)


class _Context(Protocol):
    tail: LogitTransform
    saved_tensors: tuple[Tensor, Tensor, Tensor, Tensor]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _LogProbs(torch.autograd.Function):
    """Goes through the vocabulary in slices. Chunks of targets would each make a whole gradient of the weight."""

    @staticmethod
    def forward(ctx: _Context, hidden: Tensor, weight: Tensor, targets: Tensor, tail: LogitTransform) -> Tensor:
        total = hidden.new_full(targets.shape, -torch.inf, dtype=torch.float32)
        picked = torch.zeros_like(total)
        for part in _slices(hidden, weight, targets, tail):
            picked += part.logits.gather(1, part.places)[:, 0] * part.has_target
            total = torch.logaddexp(total, part.logits.logsumexp(1))
        ctx.save_for_backward(hidden, weight, targets, total)
        ctx.tail = tail
        return picked - total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, total = ctx.saved_tensors
        tail = ctx.tail
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for part in _slices(hidden, weight, targets, tail):
            slope = None if tail.cap is None else (part.logits / tail.cap).square_().neg_().add_(1)
            grad_logits = part.logits.sub_(total[:, None]).exp_().neg_()
            grad_logits.scatter_add_(1, part.places, part.has_target[:, None].float())
            grad_logits.mul_(grad[:, None] * tail.scale)
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(hidden.dtype)
            grad_hidden += grad_logits @ part.weight
            if grad_weight is not None:
                grad_weight[part.rows] = grad_logits.T @ hidden
        return grad_hidden.to(hidden.dtype), grad_weight, None, None


@dataclass
class _Slice:
    rows: slice  # of the vocabulary
    weight: Tensor
    logits: Tensor
    has_target: Tensor
    places: Tensor  # of each target within the slice, where it has it


def _slices(hidden: Tensor, weight: Tensor, targets: Tensor, tail: LogitTransform) -> Iterator[_Slice]:
    size = max(MOST_LOGITS // 2 // max(hidden.shape), 1)
    for start in range(0, len(weight), size):
        rows = slice(start, start + size)
        part = weight[rows].to(hidden.dtype)
        places = (targets - start).clamp(0, len(part) - 1)
        yield _Slice(rows, part, tail((hidden @ part.T).float()), places == targets - start, places[:, None])


class StandIn(nn.Module):
    """Keeps what the head would get, and answers with a ramp of logits."""

    def __init__(self, head: nn.Module, vocab_size: int) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []
        self._head = [head]  # not a child, whose weights would be listed twice
        self._vocab_size = vocab_size

    @property
    def weight(self) -> Tensor:
        return self._head[0].get_parameter("weight")

    def ramp(self, device: torch.device) -> Tensor:
        ramp = torch.linspace(-100, 100, self._vocab_size, device=device)
        ramp[0].fill_(_SMALL)
        ramp[1].fill_(_HUGE)
        return ramp[None, None]

    def forward(self, hidden: Tensor) -> Tensor:
        self.inputs.append(hidden)
        return self.ramp(hidden.device)


class Head:
    """Remembers a model's tail, since fitting it waits for the device."""

    def __init__(self) -> None:
        self.tail: LogitTransform | None = None
        self.is_divisible = True

    @contextmanager
    def taken_out(self, base: PreTrainedModel, vocab_size: int) -> Iterator[StandIn]:
        head = base.get_output_embeddings()
        name = name_of(head, base)
        stand_in = StandIn(head, vocab_size)
        base.set_submodule(name, stand_in)
        try:
            yield stand_in
        finally:
            base.set_submodule(name, head)

    @torch.compiler.disable
    def learn_tail(self, stand_in: StandIn, result: Tensor) -> None:
        if len(stand_in.inputs) == 1:
            self.tail = LogitTransform.fitted(stand_in.ramp(result.device), result)
        if self.tail is None:
            self.is_divisible = False
            rank_zero_warn(
                "This model does more to its logits than scale and cap them, so the loss holds all of them at once. "
                "If memory runs out, lower micro_batch_size or seq_length."
            )
