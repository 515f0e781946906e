# @package _global_
# The model of Kitaev et al. (2020), Table 2: one layer, dim 256, 4 heads.
defaults:
  - override /model: lsh
  - override /task: duplication
  - override /optim: muon

model:
  dim: 256
  depth: 1
  heads: 4
  ff_dim: 256
  activation: gelu
  conv_taps: 0
  attn_dropout: 0.3 # every head must learn the copy, which pays when there are fewer hashes
  embedding_std: 0.05
  positions: learned
  n_hashes: 4
  bucket_size: 64
  memory: store # one layer leaves nothing to save
data:
  seq_len: 1024
trainer:
  steps: 1200
  batch_size: 8
  micro_batch_size: 4
  eval_every: 100
  eval_tokens: 8192
  save_every: 500
optim:
  lr: ${revformer.from_scratch:3e-3}
  weight_decay: 0.3
