name: adamw
lr: 6e-3
