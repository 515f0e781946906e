# @package _global_
defaults:
  - enwik8
  - override /model: delta
