# The sCM paper's sCT on ImageNet 512, size S. For M, L, XL and XXL: net.width=256, 320, 384, 448 and
# lr=9e-5, 8e-5, 7e-5, 6.5e-5, with net.dropout up to 0.35. Not yet run to the end.
base: imagenet512-diffusion
init_from: imagenet512-diffusion
steps: 100_000
lr: 1e-4
optimizer: {warmup: 0}
net: {dropout: 0.25}
objective: {name: sct, tangent: normalize, weighting: true, anchor: 0, detail: 0, references: 0, warmup: 10_000}
time: {name: lognormal, mean: -0.8, std: 1.6}
eval: {steps: [1, 2]}
published:
  source: Lu & Song 2024
  benchmark: imagenet512
  steps: [1, 2]
  fid: {192: [10.13, 9.86], 256: [5.84, 5.53], 320: [5.15, 4.65], 384: [4.33, 3.73], 448: [4.29, 3.76]}  # by net.width
  note: The paper resizes images with a bicubic filter, and scm with Lanczos.
