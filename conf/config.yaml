# docs/configuration.md explains every key. With no arguments, a small Reformer trains on the
# source of Python's standard library for two to five minutes on two cores.
defaults:
  - schema
  - _self_
  - model: reformer
  - data: stdlib
  - optim: muon
  - task: lm
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  dim: 128
  depth: 4
  heads: 4
  n_hashes: 2
  bucket_size: 32
  n_features: 64
  window: 64
trainer:
  steps: 700

hydra:
  job:
    name: train
  run:
    dir: ${revformer.run_directory:${resume}}
  sweep:
    dir: ${revformer.sweep_directory:}
  # Hydra would write its files before we know that the directory is this run's.
  output_subdir: null
  callbacks:
    directories:
      _target_: revformer.cli.train.Directories
    sweep_report:
      _target_: revformer.cli.train.SweepReport
  help:
    app_name: python -m revformer.train
