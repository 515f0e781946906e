# @package _global_
defaults:
  - enwik8_small
  - override /model: performer

trainer:
  steps: 1000 # a step takes longer
