# See docs/cluster.md. Account and partition: --default-resources slurm_account=NAME slurm_partition=NAME
executor: slurm
jobs: 50
retries: 2
latency-wait: 60
slurm-status-command: squeue  # without accounting, sacct would leave Snakemake waiting for ever
default-resources:
  mem_mb: 1000
  runtime: 30
