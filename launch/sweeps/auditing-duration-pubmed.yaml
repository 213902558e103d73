# The active-auditing paper's figure 2: the time that each rule takes on PubMed. Use --jobs 1.
base: ../pubmed.yaml
set: {transport: memory, checkpoints: false, evaluate.every: 15, defence.on_unmet: fallback}
grid:
  defence.name: [mean, multi-krum, trimmed-mean, cos-l2, flame, mab]
seeds: [0, 1, 2]
