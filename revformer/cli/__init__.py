"""What the command-line entry points share. Only this package imports Hydra."""
