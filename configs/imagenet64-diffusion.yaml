# The sCM paper's ImageNet 64 teacher: EDM2-S, with EDM2's own training values. Give data.source=FOLDER.
# Not yet run to the end.
steps: 1_048_576
batch: 2048
lr: 1e-2
precision: fp16
optimizer: {name: adam, betas: [0.9, 0.99], eps: 1e-11, warmup: 5000, decay: sqrt, decay_from: 35_000}
ema: {name: power, sigma_rel: 0.05}
data: {source: null, size: 64, labels: true, classes: 1000, holdout: 0}
net: {name: edm2, width: 192, dropout: 0.0}
objective: {name: diffusion}
time: {name: lognormal, mean: -0.8, std: 1.6}
eval: {features: inception}
published:
  source: Lu & Song 2024
  benchmark: imagenet64
  steps: [63]
  fid: {192: [1.70], 256: [1.55], 320: [1.44], 384: [1.38]}  # by net.width
  note: >-
    The paper samples with Heun's method, and this score with the multistep DPM-Solver++.
    The paper resizes images with a bicubic filter, and scm with Lanczos.
