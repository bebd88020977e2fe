"""The base of every error that the package raises on purpose."""

_LONGEST_REASON = 2000


class LitJitError(Exception):
    """A problem whose message names its cause and its fix. Each kind is also a built-in error, such as ValueError."""


def reason_of(error: BaseException) -> str:
    """A dependency's message on one line. The hub's advice, such as to log in, comes after its first line."""
    text = " ".join(str(error).split())
    return text if len(text) <= _LONGEST_REASON else text[:_LONGEST_REASON] + "..."
