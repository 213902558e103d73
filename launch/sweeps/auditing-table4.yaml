# The active-auditing paper's table 4: how `mab` depends on its settings, on GTSRB.
base: ../gtsrb.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 5}
grid:
  graph.name: [random-regular, scale-free]
  defence.audit_share: [0.8, 0.9]
  defence.mix_share: [0.8, 0.9]
  defence.threshold: [0.4, 0.5]
seeds: [0, 1, 2]
