# The first stage of `demo`.
base: demo
init_from: null
steps: 1513
lr: 6e-3
optimizer: {decay: linear, decay_from: 0.5}
objective: {name: diffusion, detail: 0.45}
time: {name: lognormal, mean: -0.4, std: 1.2}
