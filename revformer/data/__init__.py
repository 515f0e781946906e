"""From files to a token store to the batch of any step."""
