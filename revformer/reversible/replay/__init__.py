"""Recompute a module under the conditions of its first run, to get back the tensors it saved."""
