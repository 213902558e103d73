# The active-auditing paper's figure 1: predicted exposure against attack success (Kendall's τ).
base: ../pubmed.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 5, defence.name: mean}
grid:
  attack.boost: [1, 3, 5, 8, 10, 15]
seeds: [0, 1, 2]
