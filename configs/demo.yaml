# The recipe of `reid-dist demo`: a tiny, randomly initialized CadNet, trained on synthetic pedestrians.
data:
  size: [64, 32]
augment:
  brightness: 0.2
  contrast: 0.2
  saturation: 0.2
  pad: 2
model:
  name: cadnet
  backbone: resnet10t
  pretrained: false
  width: 256
train:
  epochs: 12
  lr: 2.0e-3
  warmup_epochs: 1
  schedule: cosine
  log_every: 20
