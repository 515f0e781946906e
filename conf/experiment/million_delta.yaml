# @package _global_
# The same length in 1 GiB, with a model that can recall across it.
defaults:
  - million_sliced
  - override /model: delta
