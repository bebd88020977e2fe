"""One file per compiler, each a `Backend`, imported only when chosen."""

from importlib import import_module
from importlib.util import find_spec

from lit_jit.jit.backends.base import Backend, Sink
from lit_jit.jit.config import JitConfig, backend_name
from lit_jit.jit.errors import MissingBackendError, brief

_ONNX_PACKAGES = "onnxruntime onnx onnxscript (the extra lit_jit[onnxruntime])"
# name: (file, class, modules it needs, what pip installs)
_BACKENDS = {
    "torch": ("inductor", "TorchBackend", (), ""),
    "thunder": ("thunder", "ThunderBackend", ("thunder",), "lightning-thunder==0.2.6"),
    "onnxruntime": ("onnxruntime", "OnnxRuntimeBackend", ("onnxruntime", "onnx", "onnxscript"), _ONNX_PACKAGES),
}


def _backend_class(config: JitConfig) -> type[Backend]:
    name = str(backend_name(config))
    file, class_name, needs, packages = _BACKENDS[name]
    if missing := [module for module in needs if find_spec(module) is None]:
        fix = f"Run: pip install {packages}"
        raise MissingBackendError(f"The {name} backend needs {missing[0]}, which is not installed. {fix}")
    try:
        return getattr(import_module(f"{__name__}.{file}"), class_name)
    except (ImportError, AttributeError) as error:
        raise MissingBackendError(
            f"The {name} backend does not import beside this torch ({brief(error)}). Use the default backend."
        ) from error


def check_backend(config: JitConfig) -> None:
    """Stop now if the backend is missing or its options are wrong, so that neither passes for a compile failure."""
    _backend_class(config).check(config)


def make_backend(config: JitConfig, sink: Sink) -> Backend:
    return _backend_class(config)(config, sink)
