# A small model for trackers on CPUs and edge devices. docs/models.md gives its scores and speed.
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0
  lighting: 0
  pad: 6
model:
  name: baseline
  backbone: mobilenetv3_large_100.ra_in1k
  classifiers: 1
  pooling: gem
  width: 512
  dropout: 0.1
loss:
  cosine_scale: 48
  cosine_margin: 0.35
train:
  epochs: 60
  optimizer: adamw
  lr: 1.5e-3
  weight_decay: 0.05
  warmup_epochs: 3
  schedule: cosine
