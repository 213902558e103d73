# The active-auditing paper's table 1: every rule on PubMed.
base: ../pubmed.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 5}
grid:
  graph.name: [scale-free, random-regular]
  rule:
    mean: {defence.name: mean}
    multi-krum: {defence.name: multi-krum, defence.on_unmet: fallback}
    trimmed-mean: {defence.name: trimmed-mean}
    cos-l2: {defence.name: cos-l2}
    flame: {defence.name: flame}
    mab, random places: {defence.placement: random}
    mab: {}
  attackers:
    10%: {attack.attackers: 0.1, defence.beta: 0.1}
    20%: {attack.attackers: 0.2, defence.beta: 0.2}
    30%: {attack.attackers: 0.3, defence.beta: 0.3}
seeds: [0, 1, 2]
