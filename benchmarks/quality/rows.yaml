# Overrides of `demo`. The first row sets the time, and each other's steps are stretched alike to fill it.
release: &release # `demo` as scm 0.1.0 has it
  steps: 3000
  batch: 32
  lr: 2e-3
  optimizer: {name: muon, momentum: 0.95, weight_decay: 0, decay: linear, decay_from: 0.05}
  net: &net {name: unet, width: 24, multipliers: [2], blocks: 1, attention: [], patch: 2, skip: null}
  objective: &loss {name: sct, tangent: clip, weighting: false, anchor: 0, detail: 0, references: 0}
  time: {name: lognormal, mean: -0.8, std: 1.6}
  pretrain: &first
    steps: 1200
    batch: 32
    lr: 4e-3
    optimizer: {name: muon, momentum: 0.95, weight_decay: 0, decay: linear, decay_from: 0.5}
    objective: {name: diffusion, weighting: true, detail: 0}
    time: {name: lognormal, mean: -0.4, std: 1.6}
paper:
  <<: *release
  objective: {<<: *loss, tangent: normalize, weighting: true}
diffusion:
  <<: *first
  init_from: null
  steps: 4200
  net: *net
ours: {}
