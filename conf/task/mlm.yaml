# @package _global_
task:
  name: mlm
model:
  causal: false
