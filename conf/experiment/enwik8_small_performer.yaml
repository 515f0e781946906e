# @package _global_
defaults:
  - enwik8_small
  - override /model: performer

trainer:
  steps: 1000 # a step takes longer, and this many end before the first redraw of features
