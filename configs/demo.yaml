# 16-pixel shapes: a diffusion model, then sCT from it, in minutes on a CPU.
# The two stages' steps are those that the quality benchmark ran.
init_from: demo-diffusion
steps: 2623
batch: 32
lr: 3e-3
optimizer: {name: muon, momentum: 0.9, weight_decay: 0.1, decay: cosine, decay_from: 0.05}
data: {source: shapes, size: 16}
net: {name: unet, width: 24, multipliers: [2], blocks: 1, attention: [], patch: 2, skip: 0.1}
objective: {name: sct}
