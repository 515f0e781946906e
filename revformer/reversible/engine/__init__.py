"""The one driver: it records calls, and runs them again when the backward pass needs them."""
