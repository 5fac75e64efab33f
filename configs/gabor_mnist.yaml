# The Gabor paper's classification experiment on MNIST, short enough for a CPU.
task: classification
data:
  size: [32, 32]
augment:
  brightness: 0
  contrast: 0
  saturation: 0
  lighting: 0
  flip: 0
  pad: 2
  erase: 0
model:
  name: gabor_resnet
  backbone: resnet18.tv_in1k
  classifiers: 1
  width: 256
  dropout: 0.2
train:
  epochs: 2
  batch_size: 128
  lr: 1.0e-3
  warmup_epochs: 0.2
  schedule: cosine
