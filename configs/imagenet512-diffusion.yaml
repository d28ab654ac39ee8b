# The sCM paper's ImageNet 512 teacher: EDM2-S on Stable Diffusion's latents. Give data.source=FOLDER.
# Not yet run to the end.
base: imagenet64-diffusion
optimizer: {decay_from: 70_000}
data:
  size: 512
  vae: stabilityai/sd-vae-ft-mse
  mean: [1.56, -0.695, 0.483, 0.729]
  std: [5.27, 5.91, 4.21, 4.31]
time: {name: lognormal, mean: -0.4, std: 1.0}
published:
  source: Lu & Song 2024
  benchmark: imagenet512
  steps: [63]
  fid: {192: [2.29], 256: [2.00], 320: [1.87], 384: [1.80], 448: [1.73]}  # by net.width
  guidance: {192: [1.4], 256: [1.2], 320: [1.2], 384: [1.2], 448: [1.2]}
  note: >-
    The paper samples with Heun's method, and this score with the multistep DPM-Solver++.
    The paper resizes images with a bicubic filter, and scm with Lanczos.
