# Gabor-ResNet (Yuan, Zhang and Wang, 2020): a ResNet-50 with a Gabor stem, using CadNet's head and schedule.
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
  name: gabor_resnet
  backbone: resnet50.tv_in1k
  pretrained: true
  classifiers: 4
  gabor_part: real
  width: 1024
  dropout: 0.5
loss:
  triplet_margin: 0.3
  gabor_weight: 0.1
train:
  epochs: 140
  batch_size: 64
  images_per_identity: 4
  lr: 3.0e-4
  weight_decay: 5.0e-4
  warmup_epochs: 10
  schedule: step
  drop_epochs: [80]
