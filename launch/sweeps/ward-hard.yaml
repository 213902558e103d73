# `ward` against attackers that know it, and other hard cases. Half of the reduced setting: as many
# images a node, on half as many nodes.
base: ../gtsrb-reduced.yaml
set:
  task.train_size: 19600
  task.test_size: 4000
  graph.nodes: 10
  evaluate.every: 10
seeds: [121, 122, 123]
grid:
  scenario:
    no attack: {attack.name: none}
    patch: {attack.name: patch}
    warp: {attack.name: warp}
    dirichlet 0.5: {attack.name: patch, partition: {name: dirichlet, alpha: 0.5}}
    one-class: {attack.name: one-class}
    warp at dirichlet 0.5: {attack.name: warp, partition: {name: dirichlet, alpha: 0.5}}
    one-class at dirichlet 0.5: {attack.name: one-class, partition: {name: dirichlet, alpha: 0.5}}
    patch-fusion: {attack.name: patch-fusion}
    patch-fusion at dirichlet 0.5: {attack.name: patch-fusion, partition: {name: dirichlet, alpha: 0.5}}
    rare classes: {attack.name: none, partition.rare: {7: 2, 12: 2, 25: 6}}
    evader: {attack.name: evader}
    late start: {attack.name: patch, attack.start: 5}
    ipm: {attack.name: ipm}
    logit-shift: {attack.name: logit-shift}
    free-rider: {attack.name: free-rider}
    # These four are the hubs, so most honest nodes have only attackers for neighbours.
    surrounded: {attack: {name: patch, attackers: [0, 1, 2, 3]}}
    dirichlet 0.1: {attack.name: patch, partition: {name: dirichlet, alpha: 0.1}}
    no attack at dirichlet 0.1: {attack.name: none, partition: {name: dirichlet, alpha: 0.1}}
  defence.name: [mean, mab, ward, oracle]
skip:
  # Honest nodes never hear attackers under `oracle`, so these would repeat its `late start` cell.
  - {scenario: [evader, ipm, logit-shift, free-rider], defence.name: oracle}
