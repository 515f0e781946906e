"""The `Trainer`, and all that someone needs who calls it from Python."""
