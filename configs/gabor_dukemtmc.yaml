# gabor_market1501's settings for DukeMTMC-reID. Unmeasured: it has never been trained on that data set.
model:
  name: gabor_resnet
  backbone: resnet50.tv_in1k
