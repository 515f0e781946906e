"""Layers, the stacks built from them, and the models built on those."""
