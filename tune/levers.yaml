# Searches the regularization settings and the learning rate of cadnet_fast.
recipe: cadnet_fast
search: optuna
trials: 24
space:
  train.lr: {low: 4.0e-4, high: 2.0e-3, log: true}
  train.weight_decay: {low: 1.0e-3, high: 3.0e-2, log: true}
  augment.pad: [4, 6, 10]
  augment.erase: [0.5, 0.7]
  loss.cosine_scale: [48, 64]
  model.dropout: [0.3, 0.5]
