# Easy consistency tuning (Geng et al. 2024), on our network. Not yet run to the end.
base: cifar10-diffusion
init_from: cifar10-diffusion
steps: 200_000
batch: 128
lr: 1e-4
optimizer: {name: radam, warmup: 0}
ema: {half_life: 887_000, rampup: null}  # a decay of 0.9999
net: {dropout: 0.2}
objective: {name: ect, q: 2, stages: 8, curriculum: 200_000}
time: {name: lognormal, mean: -1.1, std: 2.0}
eval: {steps: [1, 2]}
published:
  source: Geng et al. 2024
  benchmark: cifar10
  steps: [1, 2]
  fid: {128: [3.86, 2.15]}  # by net.width
  note: Those are at 200k steps, on EDM's DDPM++ without sCM's changes to the network.
