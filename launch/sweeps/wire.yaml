# What bf16 on the wire costs in accuracy.
base: {task: digits, graph: {name: random-regular, nodes: 10}, defence: mean, transport: memory}
set: {evaluate.every: 12}
grid:
  network.wire: [exact, bf16]
seeds: [0, 1, 2]
