# The CadNet paper's study of the number of classifiers, on the plain ResNet-50.
recipe: cadnet_market1501
model.name: resnet
space:
  model.classifiers: [1, 2, 3, 4, 5, 6]
