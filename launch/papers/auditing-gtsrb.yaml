# The active-auditing paper's GTSRB table at 30% attackers, with `ward` beside it.
base: ../gtsrb.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15}
grid:
  graph.name: [scale-free, random-regular]
  rule:
    mean: {defence: {name: mean}}
    mab: {defence: {name: mab}}
    ward: {defence: {name: ward}}
    multi-krum: {defence: {name: multi-krum, beta: 0.3, on_unmet: fallback}}
    trimmed-mean: {defence: {name: trimmed-mean, beta: 0.3}}
    cos-l2: {defence: {name: cos-l2, beta: 0.3}}
    flame: {defence: {name: flame}}
    mab, random places: {defence: {name: mab, placement: random}}
skip:
  - seed: [1, 2]
    rule: [multi-krum, cos-l2, flame, "mab, random places"]
  - {seed: [1, 2], rule: trimmed-mean, graph.name: scale-free}
seeds: [0, 1, 2]
