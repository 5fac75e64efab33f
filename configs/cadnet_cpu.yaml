# CadNet small enough for a CPU, with all the paper's augmentations.
data:
  size: [128, 64]
model:
  name: cadnet
  backbone: resnet18.tv_in1k
train:
  epochs: 5
  lr: 6.0e-4
  warmup_epochs: 0.5
  schedule: cosine
  log_every: 20
