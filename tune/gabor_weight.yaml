# Searches the weight of the Gabor regularizer. The first trial disables the regularizer.
recipe: gabor_market1501
search: optuna
trials: 12
space:
  loss.gabor_weight: {low: 1.0e-4, high: 10, log: true, include: [0]}
