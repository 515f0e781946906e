# docs/reference/keys.md explains every key. This file states no value of a run: what nobody states
# is decided in revformer/runs/resolve.py.
defaults:
  - schema
  - _self_
  - model: null
  - data: null
  - optim: null
  - task: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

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
    template: |
      usage: python -m revformer.train [+experiment=NAME] [GROUP=CHOICE ...] [KEY=VALUE ...]

      Train a model. With no arguments, a small one learns Python's standard library in minutes.

      Common settings:
        data.path=PATH          your data: a file, a folder or a glob
        data.seq_len=N          tokens in a sequence
        trainer.steps=N         optimizer steps
        trainer.max_minutes=X   train for this long instead
        trainer.nproc=N         processes on this machine, one for each GPU
        optim.lr=X              the peak learning rate
        model.pretrained=NAME   fine-tune this model; add model.lora_rank=8 for LoRA
        hydra.run.dir=DIR       where the checkpoints and metrics go
        resume=DIR              continue that run
        init_from=DIR           start a new run from that run's weights
        dry_run=true            only estimate the memory and the time
        -m optim.lr=0.01,0.02   sweep over values

      Groups and their choices (write +experiment=NAME and +sweep=NAME with the plus):

      $APP_CONFIG_GROUPS
      --cfg job prints every setting, and docs/reference/keys.md explains them.
