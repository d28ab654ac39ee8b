# Actions from an observation: scm train policy data.source=FILE.npz, with the arrays x (N x T x D) and cond.
init_from: policy-diffusion
steps: 1200
batch: 256
lr: 3e-3
precision: fp32
t_refine: 0.4 # at the paper's 1.1, the second call chooses between answers anew, and less exactly
optimizer: {name: muon, momentum: 0.9, weight_decay: 0.1, decay: cosine, decay_from: 0.05}
data: {source: null}
net: {name: dit, skip: 0.1}
objective: {name: scd, detail: 0} # sCT favours the commoner of two answers
