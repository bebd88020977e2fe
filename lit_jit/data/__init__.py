"""source -> examples -> tokens -> rows -> batches, and the datamodules around them."""
