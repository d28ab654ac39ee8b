# The same network as a flow map, from scratch, at MeanFlow's length and shares: three quarters of each batch learn
# the velocity, and the rest learn jumps. It has no guidance. Not yet run to the end.
base: imagenet256-diffusion
steps: 1_200_000
optimizer: {betas: [0.9, 0.95]}
objective: {name: sct, anchor: 0.75, between: 1, detail: 0, references: 0, warmup: 10_000}
time: {name: lognormal, mean: -0.4, std: 1.0}
