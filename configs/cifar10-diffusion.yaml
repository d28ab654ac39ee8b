# The sCM paper's CIFAR-10 teacher. Its times and EMA are not stated, so they are EDM's.
# Not yet run to the end.
steps: 400_000
batch: 512
lr: 1e-3
optimizer: {name: adam, betas: [0.9, 0.999], warmup: 20_000, decay: none}
ema: {name: half_life, half_life: 500_000}
data: {source: cifar10, size: 32, flip: true, holdout: 0}
net: {name: unet, width: 128, multipliers: [2, 2, 2], blocks: 4, attention: [16], dropout: 0.13}
objective: {name: diffusion}
time: {name: lognormal, mean: -1.2, std: 1.2}
eval: {features: inception}
published:
  source: Lu & Song 2024
  benchmark: cifar10
  steps: [35]
  fid: {128: [2.15]}  # by net.width
  note: The paper samples with Heun's method, and this score with the multistep DPM-Solver++.
