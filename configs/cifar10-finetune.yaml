# The first stage of `cifar10-fast`: the published DDPM, converted and tuned on the TrigFlow diffusion loss.
base: cifar10-fast
init_from: google/ddpm-cifar10-32
steps: 400
lr: 2e-4
optimizer: {name: adam}
objective: {name: diffusion}
time: {name: lognormal, mean: -0.4, std: 1.6}
