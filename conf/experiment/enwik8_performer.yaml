# @package _global_
defaults:
  - enwik8

model:
  pattern: [favor]
