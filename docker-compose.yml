# Four nodes on embedded data, over mutual TLS; node 3 attacks. The keys are readable by you alone,
# so the containers run as you:
#
#   peerward certs cluster --nodes 4 --out certs
#   PEERWARD_USER=$(id -u):$(id -g) docker compose up --build
#
# `peerward compose` writes a cluster like this, and its GPU variant, for any experiment.
x-node: &node
  image: peerward:local
  pull_policy: never
  command: [peerward, node, node.yaml, --resume]
  working_dir: /site
  user: ${PEERWARD_USER:-10001:10001}
  init: true
  restart: on-failure:5
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, peerward, health, node.yaml]
    interval: 30s
    timeout: 15s
    start_period: 5m

services:
  node-0:
    <<: *node
    build: {context: ., dockerfile: node/Dockerfile}
    volumes:
      - ./node/example/node-0.yaml:/site/node.yaml:ro
      - ./node/example/experiment.yaml:/site/experiment.yaml:ro
      - ./certs/node-0:/site/certs:ro
      - node-0:/site/state
  node-1:
    <<: *node
    volumes:
      - ./node/example/node-1.yaml:/site/node.yaml:ro
      - ./node/example/experiment.yaml:/site/experiment.yaml:ro
      - ./certs/node-1:/site/certs:ro
      - node-1:/site/state
  node-2:
    <<: *node
    volumes:
      - ./node/example/node-2.yaml:/site/node.yaml:ro
      - ./node/example/experiment.yaml:/site/experiment.yaml:ro
      - ./certs/node-2:/site/certs:ro
      - node-2:/site/state
  node-3:
    <<: *node
    volumes:
      - ./node/example/node-3.yaml:/site/node.yaml:ro
      - ./node/example/experiment.yaml:/site/experiment.yaml:ro
      - ./certs/node-3:/site/certs:ro
      - node-3:/site/state

volumes:
  node-0:
  node-1:
  node-2:
  node-3:
