"""sources/ -> layouts/ -> tokens -> packing/ -> batch, and the datamodules around them."""
