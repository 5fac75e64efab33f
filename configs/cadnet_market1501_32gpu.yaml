# CadNet with 64 images on each of 32 GPUs. Unmeasured: the batch size is larger than the paper's.
# The learning rate is the paper's times the square root of 32, the usual rule for Adam.
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0.1
model:
  name: cadnet
  backbone: resnet50.tv_in1k
train:
  epochs: 140
  batch_size: 2048
  norm_batch: 64
  lr: 1.7e-3
  warmup_epochs: 20
  schedule: step
  drop_epochs: [80]
  log_every: 10
