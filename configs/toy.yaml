# An MLP on vectors: a ring of Gaussians, or data.source=FILE.npy. Every objective runs on it.
init_from: toy-diffusion
steps: 6000
batch: 512
lr: 1e-2
precision: fp32
log_every: 200
optimizer: {name: muon, decay_from: 0.05}
data: {source: ring}
net: {name: mlp, width: 64, blocks: 6}
objective: {name: sct}
time: {name: lognormal, mean: -1.2, std: 1.4}
