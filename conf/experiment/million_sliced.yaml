# @package _global_
# The same length in 1 GiB, slice by slice.
defaults:
  - million
  - override /model: favor

model:
  slice_len: 8192
