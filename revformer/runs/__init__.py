"""Runs that are built from a config: training, sweeping, evaluating and loading them."""
