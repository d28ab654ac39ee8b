# Real data that a CPU can learn: `demo`, at 28 pixels and with a larger network.
base: demo
init_from: fashion-mnist-diffusion
steps: 3290
data: {source: fashion-mnist, size: null}
net: {width: 32, multipliers: [1, 1.5]}
