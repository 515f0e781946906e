# @package _global_
# 16 keys and values across filler, at a length that grows from 64 tokens.
defaults:
  - override /model: delta
  - override /task: recall
  - override /optim: muon

model:
  dim: 64
  depth: 2
  heads: 2
  head_dim: 64
  window: 32
  n_hashes: 16
  memory: store # two layers leave little to save
data:
  start_len: 64
  seq_len: 4096
trainer:
  steps: 3000
  batch_size: 1
  micro_batch_size: 1
  eval_every: 500
  eval_tokens: 256
optim:
  lr: ${revformer.from_scratch:2e-2}
