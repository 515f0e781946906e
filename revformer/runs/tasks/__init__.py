"""The built-in tasks. Every file here is imported, and registers its own."""
