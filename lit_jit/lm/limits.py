"""The lengths that matter to a model, read from its config."""

from transformers import PretrainedConfig


def max_length(config: PretrainedConfig) -> int | None:
    for name in ("max_position_embeddings", "max_seq_len"):
        limit = getattr(config.get_text_config(), name, None)
        if isinstance(limit, int) and limit > 0:
            return limit
    return None


def rotary_thresholds(config: PretrainedConfig) -> tuple[int, ...]:
    """Longrope switches every position's frequencies once the longest in the batch passes these."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    tables = [table for table in (parameters, *parameters.values()) if isinstance(table, dict)]
    longrope = [table for table in tables if table.get("rope_type") == "longrope"]
    return tuple({table["original_max_position_embeddings"] for table in longrope})
