"""The engine: exact reversible blocks, invertible modules and gradient caching."""
