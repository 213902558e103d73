#!/usr/bin/env bash
# Regenerates peerward/net/peer_pb2.py; with --check, fails if it is out of date.
# Generated code refuses an older protobuf runtime, so this uses the oldest one we support.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --quiet grpcio-tools==1.66.2
"$work/venv/bin/python" -m grpc_tools.protoc -Ipeerward/net=protocol \
  --python_out="$work" --pyi_out="$work" peerward/net/peer.proto
for file in peerward/net/peer_pb2.py peerward/net/peer_pb2.pyi; do
  if [ "${1:-}" = --check ]; then diff -u "$file" "$work/$file"; else cp "$work/$file" "$file"; fi
done
