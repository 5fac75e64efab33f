# DINOv2's ViT-S/14 with a plain head on its class token. docs/models.md gives its scores.
data:
  size: [252, 126]
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0
  lighting: 0
  pad: 6
model:
  name: baseline
  backbone: vit_small_patch14_dinov2.lvd142m
  classifiers: 1
  pooling: token
  width: null
  dropout: 0
loss:
  cosine_scale: 32
  cosine_margin: 0.2
train:
  epochs: 40
  optimizer: adamw
  lr: 2.0e-3
  backbone_lr_scale: 0.03
  weight_decay: 0.05
  warmup_epochs: 2
  schedule: cosine
