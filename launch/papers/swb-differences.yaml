# Experiments on where swb-cifar10.yaml differs from its paper.
base:
  task: {name: cifar10}
  partition: {name: dirichlet, alpha: 0.5, seed: 0}
  graph: {name: complete, nodes: 20}
  defence: {beta: 0.3, on_unmet: force}
  training: {rounds: 10, participation: 0.5}
  evaluate: {every: 10}
  transport: memory
  checkpoints: false
grid:
  change:
    # Of seeds 0 to 39, this one draws the most attackers into its rounds: 38 of 100 senders.
    more attackers drawn: {seed: 13}
    even shards: {partition: {name: iid, seed: 0}}
  rule:
    mean: {defence.name: mean}
    median: {defence.name: median}
    fltrust: {defence.name: fltrust}
    swb: {defence.name: swb}
    swb-dm: {defence.name: swb-dm}
  attack:
    none: {defence.beta: 0}
    label-flip: {attack: {name: label-flip}}
    sign-flip: {attack: {name: sign-flip}}
    gaussian: {attack: {name: gaussian, variant: swb}}
    alie: {attack: {name: alie, variant: swb}}
    ipm: {attack: {name: ipm, variant: swb}}
skip:
  - {change: more attackers drawn, rule: fltrust}
  - {change: more attackers drawn, attack: none}
  - {change: more attackers drawn, rule: [mean, swb-dm], attack: gaussian}
  - {change: even shards, rule: [mean, median, swb, swb-dm]}
  - {change: even shards, attack: [label-flip, gaussian, alie]}
