"""The base of every error that the package raises on purpose."""


class LitJitError(Exception):
    """A problem whose message names its cause and its fix. Each kind is also a built-in error, such as ValueError."""
