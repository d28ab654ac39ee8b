# The first stage of `images`.
base: images
init_from: null
steps: 18_000
lr: 1e-3
optimizer: {decay: linear, decay_from: 0.5}
objective: {name: diffusion, detail: 0.45}
time: {name: lognormal, mean: -0.4, std: 1.2}
