# @package _global_
task:
  name: lm
model:
  ngrams: [2, 3, 4, 6]
optim:
  clear_ngrams: true
