"""`finetune`, the run and its folder, checkpoints and logs."""
