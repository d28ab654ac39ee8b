# Improved consistency training (Song & Dhariwal 2023), on our network. Not yet run to the end.
base: cifar10-diffusion
batch: 1024
lr: 1e-4
optimizer: {name: radam, warmup: 0}
ema: {half_life: 10_140_000, rampup: null}  # a decay of 0.99993
net: {dropout: 0.3}
objective: {name: ict, s0: 10, s1: 1280, curriculum: 400_000}
time: {name: lognormal, mean: -1.1, std: 2.0}
eval: {steps: [1, 2]}
published:
  source: Song & Dhariwal 2023
  benchmark: cifar10
  steps: [1, 2]
  fid: {128: [2.83, 2.46]}  # by net.width
  note: The paper's network is NCSN++, and this recipe's is sCM's DDPM++.
