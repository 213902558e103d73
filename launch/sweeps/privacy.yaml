# What private training costs. The attacker trains without it.
base:
  task: digits
  graph: {name: complete, nodes: 4}
  attack: {name: patch, attackers: [3]}
  training: {rounds: 15, epochs: 2, batch_size: 64, optimizer: sgd, lr: 0.1, momentum: 0.9}
  evaluate: {every: 15}
  transport: memory
  checkpoints: false
seeds: [11, 12, 13]
grid:
  epsilon:
    "3": {privacy: {epsilon: 3, audit_rows: 60}}
    "8": {privacy: {epsilon: 8, audit_rows: 60}}
    none: {}
  defence.name: [mean, ward, oracle]
