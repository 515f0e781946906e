# @package _global_
# An encoder-decoder learns to reverse words. For your own pairs, set data.path and data.seq_len.
defaults:
  - override /task: seq2seq
  - override /data: reversal
  - override /optim: muon

model:
  dim: 64
  depth: 2
  heads: 4
  positions: learned
  embedding_std: 0.2
data:
  seq_len: 32
trainer:
  steps: 800
  batch_size: 64
  micro_batch_size: 32
optim:
  lr: ${revformer.from_scratch:6e-3}
