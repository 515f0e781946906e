# The delta rule finds what followed a like context, which LSH is slow to learn.
pattern: [delta, local, lsh, local]
