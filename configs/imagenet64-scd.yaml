# The sCM paper's sCD on ImageNet 64. Not yet run to the end.
base: imagenet64-sct
net: {dropout: 0.0}
objective: {name: scd, tangent: normalize, weighting: true, anchor: 0, detail: 0, warmup: 10_000}
published:
  source: Lu & Song 2024
  benchmark: imagenet64
  steps: [1, 2]
  fid: {192: [2.97, 2.07], 256: [2.79, 1.89], 320: [2.43, 1.70], 384: [2.44, 1.66]}  # by net.width
  note: The paper resizes images with a bicubic filter, and scm with Lanczos.
