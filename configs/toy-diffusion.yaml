# The first stage of `toy`.
base: toy
init_from: null
steps: 4000
lr: 1e-2
optimizer: {name: adam, decay_from: 0.5}
objective: {name: diffusion}
time: {name: lognormal, mean: -1.0, std: 1.6}
