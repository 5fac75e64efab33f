#!/usr/bin/env bash
# Runs a sweep on a Ray cluster within one SLURM allocation. The job requeues itself before the time limit and
# then resumes the remaining trials.
#
#   sbatch -A lab -p gpu --nodes 2 --gpus-per-node 4 --cpus-per-task 32 --time 4:00:00 \
#     tune/sweep.sbatch --config joint --data.root DATA --out DIR
#
# Optional variables: PYTHON (default python3), MAX_REQUEUES (100).
#SBATCH --job-name=reid-dist-sweep
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
exec "${PYTHON:-python3}" -m reid_dist.cli.slurm sweep "$@"
