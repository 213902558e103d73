# The SWB-DM paper's CIFAR-10 comparison, cut to fit two cores: 5,000 training images,
# 2,000 test images, 10 nodes and one seed. cifar10.yaml is the whole grid.
base:
  task: {name: cifar10, data: ../../../shared/data/cifar10, train_size: 5000, test_size: 2000}
  partition: {name: dirichlet, alpha: 0.5, seed: 0}
  graph: {name: complete, nodes: 10}
  defence: {beta: 0.3}
  attack: {attackers: 0.3}
  training: {rounds: 10, participation: 0.5}
  evaluate: {every: 10}
  transport: memory
grid:
  defence.name: [mean, median, swb, swb-dm]
  attack.name: [none, alie, ipm]
