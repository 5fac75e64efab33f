# Trains on clusters instead of identity labels, from any model.pretrained. docs/label_free.md gives its scores.
data:
  labels: clustered
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0
  lighting: 0
  pad: 4
model:
  name: baseline
  backbone: auto
  inherit: all
  pooling: gem
  width: null
  classifiers: 1  # this, the dropout and the cosine settings apply only with data.labels: given
  dropout: 0
loss:
  triplet_weight: 0
  cosine_scale: 20
  cosine_margin: 0
train:
  epochs: 30
  lr: 1.0e-3
  warmup_epochs: 2
  schedule: cosine
