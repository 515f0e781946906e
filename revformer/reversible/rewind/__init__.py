"""Ordinary modules, unchanged, whose inputs come back from snapshots instead of an inverse."""
