# gabor_market1501's settings for CUHK03-NP. Unmeasured: it has never been trained on that dataset.
augment:
  brightness: 0.15
  contrast: 0.15
  saturation: 0.1
model:
  name: gabor_resnet
  backbone: resnet50.tv_in1k
