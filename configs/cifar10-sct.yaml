# The sCM paper's sCT on CIFAR-10, from its teacher. The paper does not state the number of steps.
# Not yet run to the end.
base: cifar10-diffusion
init_from: cifar10-diffusion
lr: 1e-4
optimizer: {name: radam, betas: [0.9, 0.99], warmup: 0}
net: {dropout: 0.2}
objective: {name: sct, tangent: normalize, weighting: true, anchor: 0, detail: 0, references: 0, warmup: 10_000}
time: {name: lognormal, mean: -1.0, std: 1.4}
eval: {steps: [1, 2]}
published:
  source: Lu & Song 2024
  benchmark: cifar10
  steps: [1, 2]
  fid: {128: [2.85, 2.06]}  # by net.width
