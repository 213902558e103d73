# The active-auditing paper's setting: 20 processes, all of GTSRB, each node with its own start.
# Run `peerward data gtsrb` first, or give your copy with --set task.data=PATH.
task: {name: gtsrb}
partition: {name: iid}
graph: {name: scale-free, nodes: 20}
defence: {name: mab, defenders: 0.2, placement: topology}
attack: {name: patch-fusion, attackers: 0.3}
training: {rounds: 15, epochs: 5, same_init: false}
evaluate: {every: 5}
transport: grpc
device: auto
seed: 0
