# The sCM paper's sCD on ImageNet 512, with the guidance scale as an input. The larger sizes take
# net.dropout up to 0.1. Not yet run to the end.
base: imagenet512-sct
steps: 200_000
net: {dropout: 0.0}
objective: {name: scd, tangent: normalize, weighting: true, anchor: 0, detail: 0, warmup: 10_000, guidance: [1, 2]}
published:
  source: Lu & Song 2024
  benchmark: imagenet512
  steps: [1, 2]
  fid: {192: [3.07, 2.50], 256: [2.75, 2.26], 320: [2.55, 2.04], 384: [2.40, 1.93], 448: [2.28, 1.88]}  # by net.width
  guidance: {192: [1.5, 1.4], 256: [1.3, 1.2], 320: [1.3, 1.2], 384: [1.3, 1.2], 448: [1.3, 1.2]}
  note: The paper resizes images with a bicubic filter, and scm with Lanczos.
