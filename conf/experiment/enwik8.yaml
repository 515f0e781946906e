# @package _global_
# The sizes of reformer-pytorch's enwik8 example. Its constant rate of 1e-4 is replaced by a
# higher one with warm-up and decay.
defaults:
  - override /model: lsh
  - override /data: enwik8
  - override /optim: adamw

model:
  dim: 512
  depth: 6
  heads: 8
  n_hashes: 4
  bucket_size: 64
  n_features: 256
  window: 128
  activation: gelu
  attn_dropout: 0.1
  tie_layers: true
data:
  seq_len: 4096
trainer:
  steps: 20000
  batch_size: 16
  micro_batch_size: 4
  eval_every: 100
  eval_tokens: 131072
  save_every: 500
optim:
  lr: ${revformer.from_scratch:1e-3}
  warmup_steps: 500
  clip: 0.5
