# @package _global_
task:
  name: tagging
model:
  causal: false
