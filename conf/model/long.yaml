# The pattern of the Reformer's authors for very long sequences.
pattern: [local, local, lsh, local]
