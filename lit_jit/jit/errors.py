"""What the callback raises."""

from lit_jit.errors import LitJitError


class JitConfigError(LitJitError, ValueError):
    """The configuration cannot work, whatever the compiler does."""


class MissingBackendError(LitJitError, ImportError):
    """The chosen backend is not installed."""


class CompileError(LitJitError, RuntimeError):
    """Compiling or verifying failed under `on_error="raise"`."""


def brief(problem: object) -> str:
    """The gist of a compiler's message, which can run to pages."""
    lines = [line.strip() for line in str(problem).splitlines() if line.strip()]
    text = " ".join(lines[:2])[:300]
    return f"{type(problem).__name__}: {text}" if isinstance(problem, BaseException) else text
