# @package _global_
# For a laptop: five to ten minutes.
defaults:
  - override /model: reformer
  - override /data: enwik8
  - override /optim: muon

model:
  dim: 128
  depth: 4
  heads: 4
  dropout: 0.05
  memory: auto # so small a model fits whole, which saves a quarter of the time
data:
  seq_len: 512
trainer:
  steps: 3000
  batch_size: 4
  micro_batch_size: 2
  eval_every: 500
  save_every: 500
optim:
  lr: 1e-2
  weight_decay: 0.3
