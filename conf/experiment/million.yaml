# @package _global_
# Sequences of 1,048,576 tokens in 12 GiB.
defaults:
  - override /model: lsh
  - override /optim: muon

model:
  dim: 256
  depth: 6
  heads: 8
  n_hashes: 4
  bucket_size: 64
  n_features: 256
  window: 128
data:
  seq_len: 1048576
trainer:
  steps: 100
  batch_size: 1
  micro_batch_size: 1
  log_every: 1
  eval_every: 20
  save_every: 20
