#!/usr/bin/env bash
# Trains under SLURM with a process for each allocated GPU. It saves and requeues itself before the time limit and
# on preemption. Pass the account, partition and GPU flags to sbatch, and the training options after the script:
#
#   sbatch -A lab -p gpu --nodes 2 --gpus-per-node 4 --cpus-per-task 32 --time 4:00:00 \
#     launch/train.sbatch --config cadnet_market1501_8gpu --data.root DATA --out RUN
#
# Optional variables: PYTHON (default python3), NPROC_PER_NODE, MAX_RESTARTS (3), MAX_REQUEUES (100).
#SBATCH --job-name=reid-dist
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
exec "${PYTHON:-python3}" -m reid_dist.cli.slurm train "$@"
