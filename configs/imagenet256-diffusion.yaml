# DiT-XL/2 on Stable Diffusion's latents, with that paper's training values. Give data.source=FOLDER.
# For smaller ones: net.size=S, B or L. Not yet run to the end.
steps: 400_000
batch: 256
lr: 1e-4
optimizer: {name: adam, betas: [0.9, 0.999], warmup: 0, decay: none}
data:
  holdout: 0
  source: null
  size: 256
  labels: true
  classes: 1000
  flip: true
  vae: stabilityai/sd-vae-ft-mse
net: {name: dit, size: XL, patch: 2}
objective: {name: diffusion}
time: {name: lognormal, mean: -0.4, std: 1.0}
eval: {features: inception}  # no published FID applies: DiT's is for another loss and sampler
