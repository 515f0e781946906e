# @package _global_
# The same length in 1 GiB, slice by slice. On a GPU, raise slice_len to 131072.
defaults:
  - million
  - override /model: favor

model:
  slice_len: 8192
