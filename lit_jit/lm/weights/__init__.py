"""The model's weights: loading them, their types, their sharding, and which of them a checkpoint holds."""
