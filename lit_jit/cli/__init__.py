"""The recipes' settings and command line. Nothing here imports torch until a config is built."""
