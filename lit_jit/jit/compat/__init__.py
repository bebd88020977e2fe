"""The private names of torch and Lightning, and the guard that keeps a run going when a release moves one."""
