# @package _global_
# The model of the Reformer's authors for 65,536 tokens. A window of 192 matches what their local
# chunks of 128 see on average.
defaults:
  - override /model: long
  - override /data: enwik8
  - override /optim: adamw

model:
  dim: 768
  depth: 12
  heads: 8
  head_dim: 64
  ff_dim: 2048
  activation: gelu
  conv_taps: 0
  window: 192
  bucket_size: 256
  n_buckets: 512
  n_hashes: 2
  dropout: 0.2
  positions: axial
  axial_shape: [128, 512]
data:
  seq_len: 65536
trainer:
  steps: 50000
  batch_size: 8
  micro_batch_size: 1
  eval_every: 500
  eval_tokens: 524288
  save_every: 500
optim:
  lr: ${revformer.from_scratch:6e-4}
  warmup_steps: 1000
