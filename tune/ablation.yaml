# The CadNet paper's ablation table. Add --data.test true to score it on the test set.
recipe: cadnet_market1501
seeds: [0, 1]
rows:
  Baseline: {model.channel_attention: none, model.branches: residual, model.classifiers: 1}
  Four classifiers: {model.channel_attention: none, model.branches: residual}
  SCAN without self attention: {model.channel_attention: block, model.branches: residual}
  SCAN without channel attention: {model.channel_attention: none, model.branches: attentive}
  SCAN: {model.channel_attention: block, model.branches: attentive}
  Residual branch alone: {model.channel_attention: stage, model.branches: residual}
  Attentive branch alone: {model.channel_attention: stage, model.branches: attentive}
  CadNet: {model.channel_attention: stage, model.branches: both}
