# From google/ddpm-cifar10-32 to 2 steps, in minutes on one GPU.
init_from: cifar10-finetune
steps: 3000
batch: 256
lr: 4e-4
optimizer: {name: muon}
data: {source: cifar10, size: 32, flip: true}
net: {dropout: 0.1}
objective: {name: scd}
