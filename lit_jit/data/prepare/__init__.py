"""From sources to token tables and rows: splitting, tokenizing and the cache."""
