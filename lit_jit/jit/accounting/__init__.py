"""Where the time of a whole `fit` goes, and what would shorten it."""
