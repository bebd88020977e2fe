"""What a step does: its FLOPs and where they run, its sizes, and what its code mentions."""
