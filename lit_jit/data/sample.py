"""The bundled sample."""

from pathlib import Path


def sample_path() -> Path:
    """A few hundred model-written SQuAD-style questions on invented passages, in the official nested format."""
    return Path(__file__).with_name("sample.json")
