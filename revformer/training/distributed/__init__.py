"""Ranks: starting them, spreading a model over them, and stopping them together."""
