"""The built-in tasks, one for each choice of `task`."""
