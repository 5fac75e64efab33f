# CadNet-50 for the best accuracy. docs/models.md gives its scores and the reasons for these settings.
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0
  lighting: 0
  pad: 8
  erase: 0.7
model:
  classifiers: 1
  pooling: gem
  width: null
  dropout: 0.3
loss:
  triplet_weight: 0
  cosine_scale: 48
  cosine_margin: 0.35
train:
  epochs: 40
  batch_size: 128
  images_per_identity: 8
  lr: 6.0e-4
  weight_decay: 1.2e-2
  warmup_epochs: 3
  schedule: cosine
