#!/usr/bin/env bash
#SBATCH --job-name=peerward
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs an experiment under torchrun, with PROCS of its nodes on each host:
#
#   PROCS=5 sbatch --nodes=2 --cpus-per-task=10 --gpus-per-node=4 launch/slurm/experiment.sbatch FILE --out DIR
#
# Submit it with peerward's environment active. A job that is requeued goes on from its checkpoints.
set -euo pipefail
: "${PROCS:?Set PROCS, the number of nodes on each host}"

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
master=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
# Jobs that share a host need ports of their own.
port=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ]; then
  set -- "$@" --resume
fi

# Some releases of srun do not inherit the job's cores.
exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c \
  'exec python -m torch.distributed.run --node-rank "$SLURM_NODEID" "$@"' torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$PROCS" --max-restarts "${RESTARTS:-3}" \
  --master-addr "$master" --master-port "$port" -m peerward worker "$@"
