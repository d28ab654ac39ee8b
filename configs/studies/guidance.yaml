# Precision and recall of the teacher, sCD and VSD, as guidance grows.
# The rows of the teacher take one step too small to change it, and are scored in 32 solver steps.
recipe: toy
seeds: [0, 1, 2]
overrides:
  objective: {tangent: normalize, c: 10, weighting: false, anchor: 0}
  net.blocks: 3
  optimizer: {name: adam, decay_from: 0.5}
  lr: 1e-3
  time: {mean: -2.0, std: 1.4}
  data.labels: true
  steps: 600
  eval: {every: 0, n: 2048, metrics: [fd, pr]}
  preview_every: 0
variants:
  scd-1: {objective.name: scd}
  scd-2: {objective.name: scd, objective.guidance: 2}
  scd-4: {objective.name: scd, objective.guidance: 4}
  vsd-1: {objective.name: vsd, eval.steps: 1}
  vsd-2: {objective.name: vsd, eval.steps: 1, objective.guidance: 2}
  vsd-4: {objective.name: vsd, eval.steps: 1, objective.guidance: 4}
  teacher-1: &teacher {objective.name: diffusion, steps: 1, lr: 1e-12, eval.steps: 32}
  teacher-2: {<<: *teacher, eval.guidance: 2}
  teacher-4: {<<: *teacher, eval.guidance: 4}
