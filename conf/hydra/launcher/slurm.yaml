# One Slurm job for each job of a sweep. Before its time ends or it is pre-empted, a job is
# signalled, saves, and is requeued.
defaults:
  - submitit_slurm

nodes: 1
tasks_per_node: 1 # which starts trainer.nproc ranks
gpus_per_node: ${trainer.nproc}
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
signal_delay_s: 300 # must cover one step and one save
max_num_timeout: 100
