# LSH attention in every layer, as published.
pattern: [lsh]
