# CadNet-50, trained in under a minute on one GPU. docs/models.md gives its scores and explains these settings.
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0
  lighting: 0
  pad: 6
model:
  pooling: gem
  width: null
loss:
  cosine_scale: 64
  cosine_margin: 0.35
train:
  epochs: 20
  batch_size: 128
  images_per_identity: 8
  lr: 8.5e-4
  weight_decay: 4.0e-3
  warmup_epochs: 2
  schedule: cosine
