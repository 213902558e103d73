# The active-auditing paper's PubMed table at 30% attackers, with `ward` and `oracle` beside it.
base: ../pubmed.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15}
grid:
  rule:
    mean: {defence: {name: mean}}
    mab: {defence: {name: mab}}
    ward: {defence: {name: ward}}
    oracle: {defence: {name: oracle}}
seeds: [0]
