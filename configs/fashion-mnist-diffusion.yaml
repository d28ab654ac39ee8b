# The first stage of `fashion-mnist`.
base: demo-diffusion
steps: 1880
data: {source: fashion-mnist, size: null}
net: {width: 32, multipliers: [1, 1.5]}
