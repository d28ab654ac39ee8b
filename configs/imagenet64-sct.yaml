# The sCM paper's sCT on ImageNet 64, size S. For M, L and XL: net.width=256, 320, 384 and lr=9e-5, 8e-5, 7e-5.
# Not yet run to the end.
base: imagenet64-diffusion
init_from: imagenet64-diffusion
steps: 400_000
lr: 1e-4
optimizer: {warmup: 0}
net: {dropout: 0.45}
objective: {name: sct, tangent: normalize, weighting: true, anchor: 0, detail: 0, references: 0, warmup: 10_000}
time: {name: lognormal, mean: -1.0, std: 1.6}
eval: {steps: [1, 2]}
published:
  source: Lu & Song 2024
  benchmark: imagenet64
  steps: [1, 2]
  fid: {192: [3.23, 2.93], 256: [2.25, 1.81], 320: [2.08, 1.57], 384: [2.04, 1.48]}  # by net.width
  note: The paper resizes images with a bicubic filter, and scm with Lanczos.
