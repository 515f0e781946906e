# @package _global_
# A Reformer for a laptop: five to ten minutes. Its two siblings differ only in their attention.
defaults:
  - override /model: reformer
  - override /data: enwik8
  - override /optim: muon

model:
  dim: 128
  depth: 4
  heads: 4
  gate_noise: 0 # it helps at lengths beyond the trained one, and costs a little on text
  memory: auto # so small a model fits whole, which saves a quarter of the time
data:
  seq_len: 1024
trainer:
  steps: 1000
  batch_size: 4
  micro_batch_size: 2
  eval_every: 500
  save_every: 500
optim:
  lr: ${revformer.from_scratch:1e-2}
  embedding_lr_ratio: 10
