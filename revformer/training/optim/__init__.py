"""Optimizers, a file for each, and the schedule of their learning rates."""

from revformer.registry import register_folder

register_folder(__name__)
