"""What a graph does, learnt by running it on tensors that hold no data."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lit_jit.jit.compat import internals
from lit_jit.jit.compat.internals import FakeTensorMode, OperatorBase, storage_of, without_modes
from lit_jit.jit.measure.flops import Flops, FlopWatcher

# Operators whose backward gives zeros for zeros, whatever their inputs. Others can give 0 * inf.
_LINEAR = re.compile(
    r"(Add|Sub|Neg|Sum|Mean|Cat|Stack|Clone|ToCopy|Alias|AsStrided|(Unsafe)?View|Expand|T|Transpose|Permute|Select"
    r"|Slice|Split|SplitWithSizes|Unbind|(Uns|S)queeze)Backward|torch::autograd::AccumulateGrad"
)


@dataclass
class FakeRun:
    """What one run of a graph on fake tensors showed. Inputs and outputs go by their position.

    The defaults are the cautious answers for a graph that cannot run that way.
    """

    flops: Flops = Flops()
    random: bool = True
    changed_inputs: list[int] = field(default_factory=list)  # in place, and read too
    running_totals: set[int] = field(default_factory=set)  # inputs that are updated, but that no output depends on
    views_of_inputs: set[int] = field(default_factory=set)  # outputs
    cut_off: set[int] = field(default_factory=set)  # activations among the inputs that no gradient reaches
    may_blow_up: list[set[int]] = field(default_factory=list)  # for each output, its operators that are not linear
    gradients_reach: list[set[int]] | None = None  # for each output, the inputs


class _Watcher(FlopWatcher):
    def __init__(self, fake_run: FakeRun) -> None:
        super().__init__(self._add)
        self.fake_run = fake_run
        self.statistics: list[object] = []

    def _add(self, flops: Flops) -> None:
        self.fake_run.flops = self.fake_run.flops.plus(flops)

    def __torch_dispatch__(
        self, func: OperatorBase, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        self.fake_run.random |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if "batch_norm" in str(func):  # it updates its running statistics without telling autograd
            self.statistics += args[3:5]
        return super().__torch_dispatch__(func, types, args, kwargs)


def fake_run_of(graph: GraphModule, inputs: Sequence[object]) -> FakeRun:
    with without_modes(), internals.outside_checkpoints(), torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            return _fake_run(graph, inputs)
        except Exception:  # an operator that runs on real data only
            return FakeRun()


def _fake_run(graph: GraphModule, inputs: Sequence[object]) -> FakeRun:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = {i: _fake(mode, value) for i, value in enumerate(inputs) if isinstance(value, Tensor)}
    edges = {fake.grad_fn: i for i, fake in fakes.items() if fake.grad_fn is not None}
    versions = {i: fake._version for i, fake in fakes.items() if not fake.is_inference()}  # noqa: SLF001
    storages = {i: storage_of(fake) for i, fake in fakes.items()}
    fake_run = FakeRun(random=False)
    with mode, _Watcher(fake_run) as watcher:
        outputs = graph(*(fakes.get(i, value) for i, value in enumerate(inputs))) or ()

    placeholders = graph.graph.find_nodes(op="placeholder")
    for i, version in versions.items():
        changed = fakes[i]._version != version or storage_of(fakes[i]) != storages[i] or _uses_data(placeholders[i])  # noqa: SLF001
        is_statistic = any(fakes[i] is value for value in watcher.statistics)
        is_counter = changed and not fakes[i].requires_grad and _is_only_counted_up(placeholders[i])
        if is_statistic or is_counter:
            fake_run.running_totals.add(i)
        elif changed:
            fake_run.changed_inputs.append(i)
    unchanged = {storage for i, storage in storages.items() if i not in fake_run.changed_inputs}
    tensors = {i: output for i, output in enumerate(outputs) if isinstance(output, Tensor)}
    fake_run.views_of_inputs = {i for i, output in tensors.items() if storage_of(output) in unchanged}
    histories = [ancestors([getattr(output, "grad_fn", None)]) for output in outputs]
    fake_run.gradients_reach = [{edges[node] for node in history if node in edges} for history in histories]
    fake_run.may_blow_up = [{id(node) for node in history if not _LINEAR.match(node.name())} for history in histories]
    # An input that is changed in place passes gradients on without being an output.
    if not any(fakes[i].requires_grad for i in fake_run.changed_inputs):
        activations = {i for i in edges.values() if not isinstance(inputs[i], torch.nn.Parameter)}
        fake_run.cut_off = activations.difference(*fake_run.gradients_reach)
    return fake_run


def _fake(mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    """Each input gets an autograd node of its own, by which it is recognised afterwards."""
    fake = mode.from_tensor(tensor.detach())
    if not tensor.requires_grad:
        return fake
    with mode, torch.enable_grad():
        return internals.copy_with_strides(fake.requires_grad_())


def _uses_data(placeholder: torch.fx.Node) -> bool:
    """A write through `.data` leaves no trace on the tensor itself."""
    return any("_get_data_attr" in str(user.target) for user in placeholder.users)


def _is_only_counted_up(placeholder: torch.fx.Node) -> bool:
    return all(user.target == "add_" and not user.users for user in placeholder.users)


def ancestors(start: Iterable[Node | None], stop: Iterable[Node | None] = ()) -> set[Node]:
    """The autograd nodes that a backward pass visits from `start`, short of `stop`."""
    boundary = set(stop)
    found: set[Node] = set()
    waiting = list(start)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in boundary:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return found
