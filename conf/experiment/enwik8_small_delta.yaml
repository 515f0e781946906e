# @package _global_
defaults:
  - enwik8_small
  - override /model: delta

model:
  dropout: 0.1
trainer:
  steps: 3600
