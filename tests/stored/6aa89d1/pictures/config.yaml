format: 1
task:
  name: images
  train_size: null
  test_size: null
  data: ../picture-files
  classes: null
  label_column: label
  model: cnn
  size: 4
  image_column: image
  download: false
partition:
  name: iid
  alpha: 0.5
  column: null
  seed: null
graph:
  name: ring
  nodes: 2
  degree: 4
  links: 2
  path: null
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
  rounds: 2
  epochs: 2
  batch_size: 32
  optimizer: adam
  lr: 0.001
  momentum: 0.9
  lr_decay: 1.0
  warmup: null
  participation: 1.0
  same_init: true
evaluate:
  every: 1
  sample: 1000
network:
  deadline: null
  patience: 30.0
  startup: 3600.0
  wire: exact
  max_value: 1000000.0
  min_rate: 65536.0
diffusion:
  decay: 0.3
  epsilon: 0.01
  eta_l: 0.01
transport: memory
device: cpu
threads: 1
checkpoints: false
seed: 0
imports: []
