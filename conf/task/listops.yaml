# @package _global_
task:
  name: listops
model:
  causal: false
