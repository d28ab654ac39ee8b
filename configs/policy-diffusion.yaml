# The first stage of `policy`.
base: policy
init_from: null
steps: 2500
lr: 6e-3
optimizer: {decay: linear, decay_from: 0.5}
objective: {name: diffusion}
time: {name: lognormal, mean: 0.2, std: 1.4} # which answer it gives is decided at high noise
