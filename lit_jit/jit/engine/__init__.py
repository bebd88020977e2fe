"""What the callback drives, batch by batch. The engine for `tune` is in `tuning/`."""
