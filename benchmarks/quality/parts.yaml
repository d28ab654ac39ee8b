# For --rows: `demo`, and then `demo` without each of its parts.
ours: {}
no anchor: {objective.anchor: 0}
no shorter jumps: {objective.between: 0}
no bands: {objective.tangent: normalize, objective.weighting: true}
no detail: {objective.detail: 0, pretrain.objective.detail: 0}
no references: {objective.references: 0}
no smaller skip: {net.skip: null}
no cosine decay: {optimizer.decay: linear}
no weight decay: {optimizer.weight_decay: 0, pretrain.optimizer.weight_decay: 0}
no anchor, at the anchor's times: {objective.anchor: 0, time.mean: -0.3, time.std: 1.3}
no anchor or skip: {objective.anchor: 0, net.skip: null} # as a user's own network has it
