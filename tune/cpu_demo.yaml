# A reduced joint search that demonstrates a sweep in minutes. The trials are too short for selecting settings.
recipe: cadnet_cpu
model.gabor: stem
data.size: [64, 32]
data.validation: 0.05
train.max_steps: 40
train.warmup_epochs: 0.05
search: optuna
trials: 6
space:
  model.classifiers: {low: 1, high: 6}
  model.reduction: [2, 4, 8, 16]
  loss.gabor_weight: {low: 1.0e-4, high: 10, log: true, include: [0]}
