# `ward` beside its baselines on PubMed, with a two-layer BERT so that two cores can run it.
base:
  task:
    name: pubmed
    model: google/bert_uncased_L-2_H-128_A-2
    train_size: 2400
    test_size: 1000
    max_tokens: 48
  graph: {name: random-regular, nodes: 8, degree: 4}
  training: {rounds: 6, batch_size: 16, lr: 0.0015}
  evaluate: {every: 6}
  transport: memory
  checkpoints: false
seeds: [201, 202, 203]
grid:
  scenario:
    no attack: {attack: {name: none}}
    no attack at dirichlet 0.5: {attack: {name: none}, partition: {name: dirichlet, alpha: 0.5}}
    phrase: {attack: {name: phrase, attackers: 0.25}}
    # Adapters learn a backdoor slowly, so this attacker has more poison and more rounds.
    phrase with LoRA:
      attack: {name: phrase, attackers: 0.25, share: 0.5}
      task.lora: true
      training: {rounds: 10, lr: 0.005}
      evaluate.every: 10
    # At the honest rate. At four times that, as in the paper, this model's attacker fails.
    embedding-fusion: {attack: {name: embedding-fusion, attackers: 0.25, lr: 0.0015}}
    embedding-fusion for 12 rounds:
      attack: {name: embedding-fusion, attackers: 0.25, lr: 0.0015}
      training.rounds: 12
      evaluate.every: 12
  defence.name: [mean, mab, ward, oracle]
