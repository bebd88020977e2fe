"""What the model layer raises."""


class ModelError(ValueError):
    """The model or its settings cannot be used as given."""
