# What one job asks for, under both `slurm` and `slurm_local`.
nodes: 1
tasks_per_node: 1 # which starts trainer.nproc ranks
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
