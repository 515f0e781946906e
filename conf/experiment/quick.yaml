# @package _global_
# The lowest loss that we know how to reach on a CPU in minutes, on any text: set data.path.
defaults:
  - override /model: delta

model:
  depth: 2
  ff_dim: 256
  gate_noise: 0
  ngrams: [2, 3]
  ngram_mib: 256
  memory: store # two layers leave little to save
  ff_chunks: 1
data:
  tokenizer: bpe
trainer:
  max_minutes: 2.5
  max_epochs: 6
  batch_size: 2
  eval_every: 500
  save_every: 0
optim:
  lr: ${revformer.from_scratch:1e-2}
  embedding_lr_ratio: 10
  ngram_lr_ratio: 15
  warmup_steps: 10
