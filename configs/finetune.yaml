# A pipeline's own network, tuned on its own loss:
# scm train finetune init_from=PIPELINE data.source=DATA [lora.rank=16] [time.name=...]
steps: 2000
batch: 8
lr: auto
optimizer: {name: adam}
data: {source: null}
net: {name: pipeline}
objective: {name: native}
