# @package _global_
# A pretrained model on your text or conversations: all its weights, or with model.lora_rank=8.
# These are also the defaults of any run with model.pretrained. The rate is 2e-5, or 3e-4 with LoRA.
defaults:
  - override /optim: adamw

model:
  pretrained: ???
  ngrams: []
data:
  seq_len: 1024
  isolate_documents: true
trainer:
  steps: 200
  batch_size: 8
  micro_batch_size: 1
  eval_every: 50
  eval_tokens: 8192
  save_every: 50
  log_every: 1
optim:
  weight_decay: 0.0
  beta2: 0.999
  warmup_steps: 5
