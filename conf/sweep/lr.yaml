# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optim.lr: 1e-3,3e-3,1e-2,3e-2
