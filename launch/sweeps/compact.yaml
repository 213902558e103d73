# What `network.wire: compact` saves in bytes, and what it costs in accuracy and in `ward`'s defence.
base: {defence: ward, transport: memory, checkpoints: false}
seeds: [31]
grid:
  scenario:
    gtsrb:
      task: {name: gtsrb, train_size: 19600, test_size: 4000}
      graph: {name: scale-free, nodes: 10}
      attack: {name: patch, attackers: 0.3}
      training: {rounds: 10, epochs: 1}
      evaluate: {every: 10}
    pubmed:
      task:
        name: pubmed
        model: google/bert_uncased_L-2_H-128_A-2
        train_size: 2400
        test_size: 1000
        max_tokens: 48
      graph: {name: random-regular, nodes: 8, degree: 4}
      attack: {name: phrase, attackers: 0.25}
      training: {rounds: 6, batch_size: 16, lr: 0.0015}
      evaluate: {every: 6}
  network.wire: [exact, compact]
