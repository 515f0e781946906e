"""Attention layers, a file for each kind: [batch, length, dim] in and out."""
