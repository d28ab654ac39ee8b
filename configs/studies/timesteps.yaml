# Which distribution over t trains best?
recipe: demo-paper
seeds: [0, 1, 2]
overrides:
  objective: {tangent: clip, weighting: false}
  steps: 300
  pretrain.steps: 600
  eval: {every: 150, n: 512}
  preview_every: 0
variants:
  lognormal: {time.name: lognormal, time.mean: -1.0, time.std: 1.4}
  uniform: {time.name: uniform}
  sigmoid: {time.name: sigmoid}
  shift-3: {time.name: shift, time.shift: 3}
  qinglong: {time.name: qinglong}
