# The active-auditing paper's PubMed table at 30% attackers, with `ward` and `oracle` beside it.
base: ../pubmed.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15}
grid:
  rule:
    mean: {defence: {name: mean}}
    mab: {defence: {name: mab}}
    # An ordinary node that has a defender beside it takes no other neighbour's state.
    mab, only defenders heard: {defence: {name: mab, defender_weight: 0.5}}
    ward: {defence: {name: ward}}
    # No honest node mixes an attacker's state, so a shorter attack only saves time.
    oracle: {defence: {name: oracle}, attack.epochs: 1, attack.batch_size: 64}
skip:
  - {seed: 1, rule: [mean, ward, oracle]}
  - {seed: 0, rule: "mab, only defenders heard"}
seeds: [0, 1]
