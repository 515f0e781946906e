"""The driver: it records calls, and recomputes them when the backward pass needs their tensors."""
