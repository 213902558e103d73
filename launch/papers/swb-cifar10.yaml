# The SWB-DM paper's CIFAR-10 table: 30% attackers, with half of the nodes taking part in a round.
# Its server is a complete graph here, and the attacks are those of its authors' code.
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
  rule:
    mean: {defence.name: mean}
    median: {defence.name: median}
    fltrust: {defence.name: fltrust}
    swb: {defence.name: swb}
    swb-dm: {defence.name: swb-dm}
    ward: {defence.name: ward}
  attack:
    none: {defence.beta: 0}
    label-flip: {attack: {name: label-flip}}
    sign-flip: {attack: {name: sign-flip}}
    gaussian: {attack: {name: gaussian, variant: swb}}
    alie: {attack: {name: alie, variant: swb}}
    ipm: {attack: {name: ipm, variant: swb}}
seeds: [0]
