# @package _global_
task:
  name: classification
model:
  causal: false
