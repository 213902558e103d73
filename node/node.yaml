# One site's file. Paths are relative to it. docs/deployment.md explains each step.
id: 0
listen: 0.0.0.0:7400
neighbours:
  1: site-b.example.org:7400
  2: 192.0.2.12:7400
  4: "[2001:db8::4]:7400"
tls: {folder: certs}
metrics: 127.0.0.1:9400
out: state/run

# The same at every site, except for `data`.
task: {name: images, data: pictures, classes: [healthy, rust, blight]}
defence: {name: ward}
training: {rounds: 30, epochs: 2}
seed: 0
