# Why `mab` costs accuracy in a short run on text: DistilBERT at five nodes, for five rounds.
base: ../pubmed.yaml
set:
  task.train_size: 250
  task.test_size: 200
  graph: {name: complete, nodes: 5}
  attack.attackers: 0.2
  training: {rounds: 5, batch_size: 8}
  evaluate.sample: 50
  transport: memory
  checkpoints: false
grid:
  rule:
    mean: {defence: {name: mean}}
    mab: {defence: {name: mab}}
    oracle: {defence: {name: oracle}}
seeds: [0]
