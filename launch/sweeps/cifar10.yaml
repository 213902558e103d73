# The SWB-DM paper's grid of 448 runs. Its server is a complete graph here. Rules run even where
# their precondition fails, as the paper studies those failures.
base:
  task: {name: cifar10}
  partition: {name: dirichlet, alpha: 0.5, seed: 0}
  graph: {name: complete, nodes: 20}
  defence: {on_unmet: force}
  training: {rounds: 10}
  evaluate: {every: 5}
  transport: memory
  checkpoints: false
grid:
  defence.name: [mean, median, krum, bulyan, fltrust, swb, swb-dm]
  attack.name: [none, label-flip, sign-flip, gaussian, alie, ipm]
  attackers:
    0%: {defence.beta: 0}
    10%: {attack.attackers: 0.1, defence.beta: 0.1}
    20%: {attack.attackers: 0.2, defence.beta: 0.2}
    30%: {attack.attackers: 0.3, defence.beta: 0.3}
  training.participation: [0.5, 0.1]
skip:
  - {attack.name: none, attackers: [10%, 20%, 30%]}
  - {attack.name: [label-flip, sign-flip, gaussian, alie, ipm], attackers: 0%}
seeds: [0, 1]
