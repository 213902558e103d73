# The active-auditing paper's GTSRB comparison at the reduced setting, with 30% attackers.
# auditing-table2.yaml is the whole grid.
base: ../gtsrb-reduced.yaml
grid:
  graph.name: [scale-free, random-regular]
  rule:
    mean: {defence.name: mean}
    multi-krum: {defence: {name: multi-krum, beta: 0.3, on_unmet: fallback}}
    trimmed-mean: {defence: {name: trimmed-mean, beta: 0.3}}
    cos-l2: {defence: {name: cos-l2, beta: 0.3}}
    flame: {defence.name: flame}
    mab, random places: {defence: {name: mab, placement: random}}
    mab: {defence.name: mab}
    oracle: {defence.name: oracle}
    alone: {defence.name: alone}
skip:
  - graph.name: random-regular
    rule: [multi-krum, trimmed-mean, cos-l2, flame, "mab, random places"]
