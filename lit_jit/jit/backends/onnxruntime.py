"""Stock ONNX Runtime: autograd splits each graph into a forward and a backward one, and both run as ONNX models."""

import logging
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_jit.jit.backends.base import Backend, with_strides

aten = torch.ops.aten
# Their backward operators have no ONNX form, or their ONNX form lacks the outputs that backward needs.
_ALSO_DECOMPOSED = [aten.native_layer_norm, aten.native_group_norm, aten.native_dropout]
# ONNX's own batch norm would come out in its form for inference.
_ALSO_DECOMPOSED += [aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional]  # noqa: SLF001
_DRAWS: dict[object, Callable[..., Tensor]] = {
    aten.rand.default: torch.rand,
    aten.rand_like.default: torch.rand,
    aten.randn.default: torch.randn,
    aten.randn_like.default: torch.randn,
}


def _as_zeros(
    size: list[int], physical_layout: list[int], *, dtype: torch.dtype | None = None, **rest: object
) -> Tensor:
    """Stands in for `empty_permuted`. We know of no upstream report. Remove this with torch 2.9."""
    return torch.zeros(size, dtype=dtype)


_OWN_FORMS = {aten.empty_permuted.default: _as_zeros}  # torch 2.9 makes this of `empty_like`, and cannot export it


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    dynamo_options = {"dynamic": False}
    takes_counters = False

    def compile(self, graph: GraphModule, inputs: list) -> Callable:
        compiler = aot_autograd(
            fw_compiler=partial(_to_session, dump=self.sink.dump_path("forward.onnx")),
            bw_compiler=partial(_to_session, dump=self.sink.dump_path("backward.onnx")),
            decompositions={**core_aten_decompositions(), **get_decompositions(_ALSO_DECOMPOSED), **_OWN_FORMS},
        )
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels' backward has no ONNX form
            return compiler(graph, inputs)


def _to_session(graph: GraphModule, inputs: list[Tensor], dump: Path | None) -> Callable:
    if any(value.device.type != "cpu" for value in inputs):
        raise NotImplementedError("the ONNX Runtime backend runs on the CPU only")
    results: list = list(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    sources = list(graph.graph.find_nodes(op="placeholder"))
    computed = list(dict.fromkeys(node for node in results if node is not None and node not in sources))
    random = _lift_random(graph := _with_outputs(graph, computed))
    specs = [(value.shape, value.dtype) for value in [*inputs, *(node.meta["val"] for node in random)]]
    # A new thread has none of the fake-tensor and tracing modes that surround a backend, and the exporter needs that.
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(_export, graph, specs).result()
    if dump:
        dump.write_bytes(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle sessions must not hold the cores
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    used = [int(item.name.removeprefix("input")) for item in session.get_inputs()]

    def run(*args: Tensor) -> list[Tensor | None]:
        draws = zip(random, specs[len(args) :], strict=True)
        values = [*args, *(_DRAWS[node.target](shape, dtype=dtype) for node, (shape, dtype) in draws)]
        arrays = session.run(None, {f"input{i}": values[i].detach().contiguous().numpy() for i in used})
        known = dict(zip(sources, args, strict=True))
        for node, array in zip(computed, arrays, strict=True):
            traced = node.meta["val"]
            known[node] = with_strides(torch.from_numpy(array).reshape(traced.shape).to(traced.dtype), traced)
        return [known.get(node) for node in results]

    return make_boxed_func(run)


def _with_outputs(graph: GraphModule, nodes: list[torch.fx.Node]) -> GraphModule:
    """ONNX outputs cannot be None, repeated, or the inputs themselves."""
    trimmed = torch.fx.Graph()
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    trimmed.graph_copy(graph.graph, copies)
    trimmed.output(tuple(copies[node] for node in nodes))
    return GraphModule(graph, trimmed)


def _lift_random(graph: GraphModule) -> list[torch.fx.Node]:
    """Turn random draws, such as dropout's, into inputs, so that torch's seed governs them and not ONNX Runtime's."""
    draws = [node for node in graph.graph.nodes if node.target in _DRAWS]
    for i, node in enumerate(draws):
        with graph.graph.inserting_before(next(n for n in graph.graph.nodes if n.op != "placeholder")):
            node.replace_all_uses_with(graph.graph.placeholder(f"random_{i}"))
        graph.graph.erase_node(node)
    graph.recompile()
    return draws


def _not_about_torchvision(record: logging.LogRecord) -> bool:
    return "torchvision is not installed" not in record.getMessage()


def _export(graph: GraphModule, specs: list[tuple[torch.Size, torch.dtype]]) -> bytes:
    if any(dtype == torch.bfloat16 for _, dtype in specs):
        raise NotImplementedError("ONNX Runtime's CPU kernels have no bf16; train in fp32")
    for node in graph.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default  # strides mean nothing in ONNX
    graph.recompile()
    examples = tuple(torch.empty(shape, dtype=dtype) for shape, dtype in specs)
    names = [f"input{i}" for i in range(len(specs))]
    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_not_about_torchvision)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(graph.eval(), examples, input_names=names, dynamo=True, verbose=False)
        except torch.onnx.errors.OnnxExporterError as error:  # its own message is a page of general advice
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise cause from None
    return program.model_proto.SerializeToString()  # type: ignore[union-attr]
