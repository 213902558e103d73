# The active-auditing paper's PubMed table at 30% attackers, with `ward` and `oracle` beside it.
base: ../pubmed.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15}
grid:
  rule:
    mean: {defence: {name: mean}}
    mab: {defence: {name: mab}}
    ward: {defence: {name: ward}}
    # No honest node mixes an attacker's state, so a shorter attack only saves time.
    oracle: {defence: {name: oracle}, attack.epochs: 1, attack.batch_size: 64}
skip:
  - {seed: 1, rule: [mean, ward, oracle]}
seeds: [0, 1]
