#!/usr/bin/env bash
#SBATCH --job-name=peerward-site
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@60
#
# Runs one site, and goes on after it is pre-empted or reaches its time limit:
#
#   sbatch --time=4:00:00 --gpus=1 launch/slurm/site.sbatch study.json
#
# Submit it with peerward's environment active.
set -uo pipefail
UNFINISHED=75

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m peerward node "$@" --resume
status=$?
# The limit ends a site whose neighbours never come back.
if [ "$status" = "$UNFINISHED" ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${REQUEUES:-50}" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
