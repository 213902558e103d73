# `ward` in the setting of auditing-gtsrb.yaml, but from one initial model, as is our default.
base: ../gtsrb.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15, training.same_init: true}
grid:
  rule:
    ward: {defence: {name: ward}}
seeds: [3, 4]
