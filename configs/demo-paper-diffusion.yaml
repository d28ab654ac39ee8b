# The first stage of `demo-paper`.
base: demo-paper
init_from: null
steps: 1200
lr: 4e-3
optimizer: {decay_from: 0.5}
objective: {name: diffusion}
time: {name: lognormal, mean: -0.4, std: 1.6}
