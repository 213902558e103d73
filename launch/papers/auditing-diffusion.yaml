# The active-auditing paper's figure 3: predicted exposure against attack success (Kendall's τ).
base: ../gtsrb.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15, defence: {name: mean}}
grid:
  attack.boost: [0.01, 0.1, 0.5, 1, 3]
seeds: [0]
