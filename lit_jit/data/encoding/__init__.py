"""From an example's text to token ids that fit a row."""
