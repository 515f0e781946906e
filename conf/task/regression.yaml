# @package _global_
task:
  name: regression
model:
  causal: false
