"""Layers, the stacks built from them, and the models built on those."""

from revformer.models import attention, feed_forward  # noqa: F401 (they register their kinds)
