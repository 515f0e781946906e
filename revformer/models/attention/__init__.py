"""Attention layers, a file for each kind: [batch, length, dim] in and out."""

from revformer.registry import register_folder

register_folder(__name__)
