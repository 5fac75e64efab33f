# Searches the classifier count, reduction ratio and Gabor weight jointly, on CadNet with the Gabor stem.
recipe: cadnet_market1501
model.gabor: stem
search: optuna
trials: 40
asha_after: 20
space:
  model.classifiers: {low: 1, high: 6}
  model.reduction: [2, 4, 8, 16]
  loss.gabor_weight: {low: 1.0e-4, high: 10, log: true, include: [0]}
