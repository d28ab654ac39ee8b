# N levels against continuous time. In fp32, or the comparison measures rounding.
recipe: demo-paper
seeds: [0, 1, 2]
overrides:
  objective: {name: scd, tangent: clip, weighting: false, anchor: 0, detail: 0}
  precision: fp32
  steps: 200
  pretrain.steps: 600
  eval: {every: 0, n: 512}
  preview_every: 0
variants:
  continuous: {}
  8-levels: {objective.levels: 8}
  64-levels: {objective.levels: 64}
  1024-levels: {objective.levels: 1024}
