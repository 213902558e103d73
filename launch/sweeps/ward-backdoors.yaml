# `ward` against backdoors other than a plain sticker or a warp, in the setting of ward-hard.yaml.
base: ../gtsrb-reduced.yaml
set:
  task.train_size: 19600
  task.test_size: 4000
  graph.nodes: 10
  evaluate.every: 10
  checkpoints: false
seeds: [121, 122, 123]
grid:
  attack.name:
    [stripes, tint, posterise, blend, needle, dba, neurotoxin, edge-case, a3fl, iba]
  defence.name: [mean, ward, oracle]
