# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.n_hashes: 1,2,4,8
