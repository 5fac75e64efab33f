# The CadNet paper's study of self attention's reduction ratio.
recipe: cadnet_market1501
space:
  model.reduction: [2, 4, 8, 16]
