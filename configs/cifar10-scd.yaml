# The sCM paper's sCD on CIFAR-10. Not yet run to the end.
base: cifar10-sct
net: {dropout: 0.0}
objective: {name: scd, tangent: normalize, weighting: true, anchor: 0, detail: 0, warmup: 10_000}
published:
  source: Lu & Song 2024
  benchmark: cifar10
  steps: [1, 2]
  fid: {128: [3.66, 2.52]}  # by net.width
