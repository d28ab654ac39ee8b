# Every objective, from one teacher, in the time that sCT takes for 200 steps.
recipe: demo-paper
seeds: [0, 1, 2]
equal_time: true
overrides:
  objective: {tangent: clip, weighting: false, anchor: 0, detail: 0, references: 0}  # for those that have them
  steps: 200
  pretrain.steps: 600
  eval: {every: 0, n: 512}
  preview_every: 0
variants:
  sct: {}
  scd: {objective.name: scd}
  ct: {objective.name: ct, time.name: karras}
  cd: {objective.name: cd, time.name: karras}
  ict: {objective.name: ict, time.name: lognormal, time.mean: -1.1, time.std: 2}
  ect: {objective.name: ect, time.name: lognormal, time.mean: -1.1, time.std: 2}
  vsd: {objective.name: vsd, time.name: lognormal, time.mean: -0.8, time.std: 1.6}
