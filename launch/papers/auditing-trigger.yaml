# auditing-pubmed.yaml with the trigger of the authors' notebook, which is 250 times their text's.
base: ../pubmed.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15, attack.intensity: 5}
grid:
  rule:
    mean: {defence: {name: mean}}
    mab: {defence: {name: mab}}
seeds: [0]
