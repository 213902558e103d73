format: 1
task:
  name: table
  train_size: null
  test_size: null
  data: ../visits.csv
  classes: null
  label_column: label
  unlabelled: refuse
  header: null
  quoted: null
  encoding: null
  decimal: null
  kind: null
  ignore: []
  categories: []
  missing: []
  hidden:
  - 2
  schema_file: null
partition:
  name: iid
  alpha: 0.5
  column: null
  rare: {}
  seed: null
graph:
  name: ring
  nodes: 2
  degree: 4
  links: 2
  path: null
  form: null
defence:
  name: mean
  defenders: 0.2
  placement: topology
  beta: 0.2
  f: null
  on_unmet: refuse
  cache: false
attack:
  name: none
  attackers: 0.3
  start: 1
  eclipse: false
training:
  rounds: 1
  epochs: 2
  batch_size: 32
  optimizer: adamw
  lr: 0.002
  momentum: 0.9
  lr_decay: 0.9
  warmup: null
  participation: 1.0
  same_init: true
evaluate:
  every: 1
  sample: 1000
  prompts: 100
network:
  deadline: null
  patience: 30.0
  startup: 3600.0
  wire: exact
  max_value: 1000000.0
  min_rate: 65536.0
  quorum: null
  grace: 5.0
  slow_sites: []
diffusion:
  decay: 0.3
  epsilon: 0.01
  eta_l: 0.01
transport: memory
device: auto
threads: null
checkpoints: true
closing_rounds: 0
privacy: null
seed: 0
imports: []
