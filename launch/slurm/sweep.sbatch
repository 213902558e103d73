#!/usr/bin/env bash
#SBATCH --job-name=peerward-sweep
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs a sweep as a job array, in which each task takes a share of the cells:
#
#   sbatch --array=1-8 --gpus=1 launch/slurm/sweep.sbatch FILE --out DIR
#
# Submit it with peerward's environment active. `peerward sweep FILE --out DIR` then writes the tables.
set -euo pipefail
: "${SLURM_ARRAY_TASK_ID:?Submit it with --array, such as --array=1-8}"

part=$(((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN) / SLURM_ARRAY_TASK_STEP + 1))
exec python -m peerward sweep "$@" --part "$part/$SLURM_ARRAY_TASK_COUNT"
