# Averaging both of LoRA's factors, beside training B alone on one frozen A (FFA-LoRA). Each site
# holds other categories, which is where the mean of the factors is furthest from that of the products.
base:
  task: {name: dolly, max_tokens: 64, whole_rows: true, train_size: 256, test_size: 200}
  graph: {name: complete, nodes: 4}
  partition: {name: column, column: category}
  defence: mean
  training: {rounds: 2}
  evaluate: {every: 2}
  transport: memory
  checkpoints: false
grid:
  task.lora: [true, {freeze_a: true}]
  training.lr: [0.001, 0.003]
