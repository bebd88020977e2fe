"""finetune(), checkpoints, throughput, the run folder and the recipe command line."""
