format: 1
task:
  name: stored_programs:small_digits
  train_size: null
  test_size: null
partition:
  name: iid
  alpha: 0.5
  column: null
  rare: {}
  seed: null
graph:
  name: complete
  nodes: 4
  degree: 4
  links: 2
  path: null
  form: null
defence:
  name: ward
  defenders: 0.2
  placement: topology
  beta: 0.2
  f: null
  on_unmet: refuse
  cache: false
  false_positive_rate: 0.02
  tests: []
  allow: []
  clip: 4.0
  strictness: 2.0
  trigger_size: 0.02
  search_share: 0.25
  vaccine_share: 0.125
attack:
  name: patch
  attackers:
  - 3
  start: 1
  eclipse: false
  target: 7
  source: null
  share: 0.25
  distance_penalty: 0.0
  cosine_penalty: 0.0
  size: null
  trigger: null
training:
  rounds: 4
  epochs: 5
  batch_size: 32
  optimizer: adam
  lr: 0.01
  momentum: 0.9
  lr_decay: 1.0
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
device: cpu
threads: 1
checkpoints: true
closing_rounds: 0
privacy: null
seed: 0
imports: []
