"""When a run saves, how the files are written, and what a resume needs."""
