"""Weights that stay in their files, and are in memory only while an operation uses them."""
