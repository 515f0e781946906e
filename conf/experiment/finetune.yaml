# @package _global_
# A pretrained model on your text or conversations: all its weights, or with model.lora_rank=8.
defaults:
  - override /optim: adamw

model:
  pretrained: ???
data:
  seq_len: 1024
trainer:
  steps: 200
  batch_size: 8
  micro_batch_size: 1
  eval_every: 50
  eval_tokens: 8192
  save_every: 50
  log_every: 1
optim:
  lr: ${revformer.if_set:${model.lora_rank},3e-4,2e-5}
  weight_decay: 0.0
  beta2: 0.999
  warmup_steps: 5
