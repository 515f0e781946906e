# @package _global_
# ListOps of Long Range Arena, with 500 to 2,000 tokens. Training starts on shorter expressions:
# on long ones alone, this model learns nothing in its first minutes.
defaults:
  - override /task: listops
  - override /model: delta

model:
  dim: 64
  depth: 2
  heads: 2
  ff_dim: 192
  gate_noise: 0
  memory: store # two layers leave little to save
data:
  seq_len: 2000
  start_len: 125
trainer:
  steps: 2000
  batch_size: 16
  micro_batch_size: 4
  eval_every: 0
optim:
  lr: ${revformer.from_scratch:5e-3}
