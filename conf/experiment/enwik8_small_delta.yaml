# @package _global_
defaults:
  - enwik8_small
  - override /model: delta
