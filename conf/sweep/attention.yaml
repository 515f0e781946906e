# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: reformer,performer,transformer
