id: 3
listen: 0.0.0.0:7400
neighbours: {0: "node-0:7400", 1: "node-1:7400", 2: "node-2:7400"}
tls: {folder: certs}
metrics: 0.0.0.0:9400
out: state/run
experiment: experiment.yaml
