# @package _global_
# Which module is this piece of code from? For your own labels, set data.path.
defaults:
  - override /task: classification
  - override /data: modules

data:
  seq_len: 256
trainer:
  steps: 400
  batch_size: 16
  micro_batch_size: 8
  eval_every: 100
optim:
  lr: ${revformer.from_scratch:3e-3}
