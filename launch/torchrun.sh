#!/usr/bin/env bash
# Runs an experiment under torchrun, one node a rank. If a rank dies, all restart from their
# checkpoints.
#
#   One host:   PROCS=10 launch/torchrun.sh launch/digits.yaml --out runs/torchrun
#   Each of several, with HOST_RANK from 0 and MASTER the host of rank 0:
#               HOSTS=2 HOST_RANK=0 MASTER=host-a PROCS=5 launch/torchrun.sh FILE --out DIR
#
# HOSTS × PROCS must equal graph.nodes. Further arguments go to `peerward worker`.
set -euo pipefail
: "${PROCS:?Set PROCS, the number of nodes on this host}"

if [ "${HOSTS:-1}" = 1 ]; then
  place=(--standalone --local-addr 127.0.0.1)
  [ "$(uname)" = Linux ] && export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}"
else
  place=(--nnodes "$HOSTS" --node-rank "${HOST_RANK:?Set HOST_RANK, from 0 to HOSTS - 1}"
    --master-addr "${MASTER:?Set MASTER, the host with HOST_RANK=0}" --master-port "${PORT:-29500}")
fi

python="${PYTHON:-$(dirname "$0")/../.venv/bin/python}"
command -v "$python" >/dev/null || python=python3
exec "$python" -m torch.distributed.run "${place[@]}" --nproc-per-node "$PROCS" \
  --max-restarts "${RESTARTS:-3}" -m peerward worker "$@"
