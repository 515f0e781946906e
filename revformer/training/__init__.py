"""The one trainer, and all that a run needs around it."""
