# Modules are found beside this file.
task: {name: "own_task:tumours", width: 16}
graph: {name: complete, nodes: 5}
defence: {name: "own_rule:nearest_half", keep: 0.6}
attack: {name: "own_attack:Shrink", attackers: [4], factor: -4}
training: {rounds: 5, epochs: 3, lr: 0.01}
