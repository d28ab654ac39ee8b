# A flow map from scratch, with no teacher: half of each batch learns the velocity, and half learns jumps.
# Sample it with --solver jumps, --solver dpm, or neither.
base: demo
init_from: null
steps: 4000
optimizer: {decay_from: 0.3}
objective: {anchor: 0.5, between: 0.5}
