# CadNet as published (Munir, Martinel and Micheloni, 2022). docs/models.md lists the values that we chose.
data:
  size: [256, 128]
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0.1
  lighting: 0.1
  flip: 0.5
  pad: 0
  erase: 0.5
model:
  name: cadnet
  backbone: resnet50.tv_in1k
  pretrained: true
  classifiers: 4
  reduction: 16
  width: 1024
  dropout: 0.5
loss:
  triplet_margin: 0.3
train:
  epochs: 140
  batch_size: 64
  images_per_identity: 4
  lr: 3.0e-4
  weight_decay: 5.0e-4
  warmup_epochs: 10
  schedule: step
  drop_epochs: [80]
