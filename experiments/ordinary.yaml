# A federation that generalises well, so that no influence of a few records is measurable.
title: Ordinary records, and what the model's change gives away
mode: federated
datasets: [bloodmnist]
seeds: [0]
settings:
  recipe: plain
  request: {client: client-0, sample: [1, 5, 200]}
methods: [maverick, sbs-sbc]
metrics: [accuracy, forget-accuracy, membership-auc, difference-auc]
