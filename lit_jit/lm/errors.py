"""What the model layer raises."""

from lit_jit.errors import LitJitError


class ModelError(LitJitError, ValueError):
    """The model or its settings cannot be used as given."""
