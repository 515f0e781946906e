# @package _global_
defaults:
  - enwik8_small
  - override /model: delta

data:
  seq_len: 1024
trainer:
  steps: 1300
