# One Slurm job for each job of a sweep. Before its time ends or it is pre-empted, a job is
# signalled, saves, and is requeued.
defaults:
  - submitit_slurm
  - resources

gpus_per_node: ${revformer.gpus:} # the largest trainer.nproc of the sweep
signal_delay_s: 300 # must cover one step and one save
max_num_timeout: 100
