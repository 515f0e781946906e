"""What a model learns from examples, and what it then says of new ones."""
