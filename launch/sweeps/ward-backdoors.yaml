# `ward` against backdoors that are no plain stickers, in the setting of ward-hard.yaml.
base: ../gtsrb-reduced.yaml
set:
  task.train_size: 19600
  task.test_size: 4000
  graph.nodes: 10
  evaluate.every: 10
  checkpoints: false
seeds: [31, 32, 33]
grid:
  attack.name: [warp, stripes, tint, dba, neurotoxin, edge-case, a3fl, iba]
  defence.name: [mean, ward, oracle]
