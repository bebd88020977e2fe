"""What the callback raises."""

from lit_jit.errors import LitJitError


class JitConfigError(LitJitError, ValueError):
    """The configuration cannot work, whatever the compiler does."""


class MissingBackendError(LitJitError, ImportError):
    """The chosen backend is not installed."""


class CompileError(LitJitError, RuntimeError):
    """Compiled training cannot go on.

    Under `on_error="raise"`, it comes in place of a fallback: when compiling or verifying fails, when a call has to
    run again eagerly, at the limit on recompiles, or when this torch or Lightning lets nothing be compiled.

    Under any `on_error`, it comes when a call's gradients must be computed again eagerly and cannot be: one of the
    call's inputs has since been changed in place, or it is differentiated twice and holds a custom autograd function.
    """


def is_unforeseen(error: Exception) -> bool:
    """As opposed to an error that we raise on purpose, or a warning that the user has made an error."""
    return not isinstance(error, LitJitError | Warning)


def brief(problem: object) -> str:
    """The gist of a compiler's message, which can run to pages."""
    lines = [line.strip() for line in str(problem).splitlines() if line.strip()]
    text = " ".join(lines[:2])[:300]
    return f"{type(problem).__name__}: {text}" if isinstance(problem, BaseException) else text
