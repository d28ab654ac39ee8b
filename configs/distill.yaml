# A pipeline's own network, made to sample in a few steps:
# scm train distill init_from=PIPELINE data.source=DATA [lora.rank=16]
steps: 4000
batch: 16
lr: auto
optimizer: {name: adam}
data: {source: null}
net: {name: pipeline}
objective: {name: scd, detail: 0}
time: {name: lognormal, mean: 0.0, std: 1.6}
