# What the root docker-compose.yml trains. Each node takes its shard and its role from here.
task: {name: digits}
graph: {name: complete, nodes: 4}
attack: {name: patch, attackers: [3]}
training: {rounds: 12}
threads: 1
