"""Options in, a task out: the commands' flags and defaults."""
