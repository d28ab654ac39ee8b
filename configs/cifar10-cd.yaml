# Consistency distillation (Song et al. 2023), with its published grid on our network. Not yet run to the end.
base: cifar10-ct
init_from: cifar10-diffusion
objective: {name: cd, distance: lpips, levels: 18, solver: heun, mu: 0.0}
published:
  source: Song et al. 2023
  benchmark: cifar10
  steps: [1, 2]
  fid: {128: [3.55, 2.93]}  # by net.width
  note: The paper's network is NCSN++, and this recipe's is sCM's DDPM++.
