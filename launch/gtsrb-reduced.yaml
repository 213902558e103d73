# The reduced setting, for machines without a GPU: 10 rounds of 1 epoch from a shared start.
task: {name: gtsrb}
graph: {name: scale-free, nodes: 20}
attack: {name: patch-fusion, attackers: 0.3}
training: {rounds: 10, epochs: 1}
evaluate: {every: 5, sample: 3000}
transport: memory
