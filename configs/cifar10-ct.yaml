# Consistency training (Song et al. 2023), with its published schedule on our network. Not yet run to the end.
base: cifar10-diffusion
steps: 800_000
lr: 4e-4
optimizer: {name: radam, warmup: 0}
ema: {half_life: 3_550_000, rampup: null}  # a decay of 0.9999
net: {dropout: 0.0}
objective: {name: ct, distance: lpips, s0: 2, s1: 150, mu0: 0.9, curriculum: 800_000, references: 0}
time: {name: karras}
eval: {steps: [1, 2]}
published:
  source: Song et al. 2023
  benchmark: cifar10
  steps: [1, 2]
  fid: {128: [8.70, 5.83]}  # by net.width
  note: The paper's network is NCSN++, and this recipe's is sCM's DDPM++.
