"""Modules whose inputs follow from their outputs, and chains of them."""
