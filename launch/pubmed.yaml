# The active-auditing paper's text setting: DistilBERT at 20 nodes.
# Run `peerward data pubmed` first, or give your copy with --set task.data=PATH.
task: {name: pubmed, train_size: 1000, test_size: 1000}
graph: {name: scale-free, nodes: 20}
defence: {name: mab, defenders: 0.2}
attack: {name: embedding-fusion, attackers: 0.3}
training: {rounds: 15, autocast: true}
evaluate: {every: 5}
transport: grpc
