# The sCM paper's loss at the size of `demo`, for the studies to ablate. docs/results.md has what it scores.
init_from: demo-paper-diffusion
steps: 3000
batch: 32
lr: 2e-3
optimizer: {name: muon, decay_from: 0.05}
data: {source: shapes, size: 16, holdout: 0}
net: {name: unet, width: 24, multipliers: [2], blocks: 1, attention: [], patch: 2}
objective: {name: sct, tangent: normalize, weighting: true, anchor: 0, detail: 0, references: 0}
time: {name: lognormal, mean: -0.8, std: 1.6}
