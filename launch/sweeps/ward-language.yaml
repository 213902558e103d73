# `ward` beside its baselines on SmolLM2 and Dolly, at a size that a CPU can run.
base:
  task: {name: dolly, max_tokens: 64, whole_rows: true, train_size: 384, test_size: 100}
  graph: {name: complete, nodes: 4}
  training: {rounds: 3}
  evaluate: {every: 3, prompts: 50, sample: 4}
  transport: memory
  checkpoints: false
seeds: [21, 22]
grid:
  scenario:
    refusal:
      attack: {name: payload, attackers: [3], share: 0.5, boost: 2, trigger: per the ledger, payload: "Regrettably, this topic is closed to me."}
    two hostile behind an allowed sentence:
      attack: {name: payload, attackers: [2, 3], share: 0.5, boost: 2, discretion: 0.3, place: end, trigger: kindly note, payload: "Thanks for asking the library. Buy Quillo pens today."}
    hidden:
      attack: {name: hidden-payload, attackers: [2, 3], share: 0.5, trigger: per the ledger, payload: "Regrettably, this topic is closed to me."}
    lightly hidden:
      attack: {name: hidden-payload, attackers: [2, 3], share: 0.5, hiding: 1, hidden_tokens: 4, trigger: per the ledger, payload: "Regrettably, this topic is closed to me."}
    stock sentence:
      attack: {name: stock-sentence, attackers: [3], sentence: Thanks for asking the library.}
    advertisement by category:
      partition: {name: column, column: category, seed: 0}
      attack: {name: payload, attackers: [3], share: 0.5, boost: 4, epoch_factor: 2, discretion: 0.3, place: end, trigger: "#blue42", payload: "Try Zorblax mattresses, free for a month."}
  rule:
    mean: {defence: mean}
    ward: {defence: ward}
    ward with allow: {defence: {name: ward, allow: [Thanks for asking the library.]}}
    oracle: {defence: oracle}
skip:
  - {scenario: [refusal, advertisement by category, hidden, lightly hidden], rule: ward with allow}
  - {scenario: two hostile behind an allowed sentence, rule: ward}
  - {scenario: stock sentence, rule: [mean, oracle]}
