# Your own images: scm train images data.source=FOLDER [data.size=64] [minutes=30]
# `fit` scales the network, the batch, the rates and the length below to the device and the data.
init_from: images-diffusion
fit: true
steps: 32_000
batch: 64
lr: 5e-4
optimizer: {name: muon, momentum: 0.9, weight_decay: 0.1, decay: cosine, decay_from: 0.05}
data: {source: null, size: 64}
net:
  name: unet
  width: 64
  multipliers: auto
  blocks: 2
  attention: [8]
  head_width: 64
  patch: auto
  dropout: 0.1
  skip: 0.1
objective: {name: sct}
