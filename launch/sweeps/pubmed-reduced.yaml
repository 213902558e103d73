# DistilBERT as five processes over gRPC, for two cores. Each holds the paper's 50 sentences, in
# smaller batches so that five rounds take enough steps to learn.
base: ../pubmed.yaml
set:
  task.train_size: 250
  task.test_size: 200
  graph: {name: complete, nodes: 5}
  attack.attackers: 0.2
  training: {rounds: 5, batch_size: 8}
  evaluate.sample: 50
  checkpoints: false
grid:
  defence.name: [mean, mab]
