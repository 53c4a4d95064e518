# A federation with so few records that it learns them by heart. Membership is then visible.
title: Ordinary records whose membership is visible
mode: federated
datasets: [bloodmnist]
seeds: [0, 1, 2]
settings:
  recipe: plain
  clients: 2
  rounds: 10
  training: {epochs: 6, batch-size: 32, decay-after: 7}
  scenario: {records: 400}
  request: {client: client-0, sample: 120}
methods: [retrain, maverick, sbs-sbc]
metrics: [accuracy, forget-accuracy, membership-auc, difference-auc, mia-rate]
