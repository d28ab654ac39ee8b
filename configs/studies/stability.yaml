# The sCM paper's own ablations. Each variant undoes one of its changes.
recipe: demo-paper
seeds: [0, 1, 2]
overrides:
  steps: 300
  pretrain.steps: 600
  eval: {every: 150, n: 512}
  preview_every: 0
plots: [tangent]
variants:
  scm: {}
  edm-c-noise: {net.c_noise: edm}
  fourier-16: {net.embedding: fourier, net.fourier_scale: 16}
  adagn: {net.conditioning: adagn}
  clipped-tangent: {objective.tangent: clip}
  raw-tangent: {objective.tangent: none}
  no-weighting: {objective.weighting: false}
  no-warmup: {objective.warmup: 0}
