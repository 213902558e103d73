# A quick experiment on embedded data. Every key but `task` has a default.
task: {name: digits}
graph: {name: random-regular, nodes: 10, degree: 4}
defence: {name: ward}
attack: {name: patch, attackers: 0.3}
training: {rounds: 12}
transport: grpc
seed: 0
