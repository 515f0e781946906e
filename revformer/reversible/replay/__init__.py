"""Running a module a second time, to get back what its first run saved."""
