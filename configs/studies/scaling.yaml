# The score against arithmetic, over network widths. Each width has its own teacher.
recipe: demo-paper
seeds: [0, 1, 2]
overrides:
  objective: {name: scd, tangent: clip, weighting: false, anchor: 0, detail: 0}
  steps: 200
  pretrain.steps: 600
  eval: {every: 100, n: 512}
  preview_every: 0
plots: [arithmetic]
grid:
  net.width: [16, 24, 40]
