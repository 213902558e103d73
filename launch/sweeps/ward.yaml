# `ward` beside its baselines on GTSRB, at the reduced setting.
base: ../gtsrb-reduced.yaml
grid:
  scenario:
    patch: {attack.name: patch}
    patch-fusion: {attack.name: patch-fusion}
    blend: {attack.name: blend}
    needle: {attack.name: needle}
    no attack: {attack.name: none}
    dirichlet 0.5: {attack.name: patch, partition: {name: dirichlet, alpha: 0.5}}
    # Four of node 10's five neighbours are attackers.
    surrounded: {attack: {name: patch, attackers: [4, 5, 8, 11, 17, 19]}}
    # The same defaults on other data. A third of FEMNIST, on half as many nodes.
    femnist:
      task: {name: femnist, train_size: 12000, test_size: 2000}
      graph.nodes: 10
      attack.name: patch
  defence.name: [mean, mab, ward, oracle]
skip:
  - {scenario: no attack, defence.name: [mab, oracle]}
