# @package _global_
# A masked language model. Its checkpoint can start a classifier, through init_from.
defaults:
  - override /task: mlm
  - override /optim: muon

data:
  seq_len: 256
trainer:
  steps: 1000
  batch_size: 16
  micro_batch_size: 8
optim:
  lr: ${revformer.from_scratch:6e-3}
