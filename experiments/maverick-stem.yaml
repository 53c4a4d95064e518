# The printed recipe with the released code's 3x3 stem. That network takes several times as long
# as the default, so the data and the training are cut down.
title: The printed recipe with a 3x3 stem
mode: federated
datasets: [bloodmnist]
settings:
  recipe: plain
  clients: 2
  rounds: 8
  model: {stem: 3x3}
  training: {batch-size: 32, decay-after: 5}
  scenario: {records: 800, marker: {share: 0.3}}
  request: {client: client-0, marked: true}
  measure-on: validation
methods:
  - {method: maverick-paper, settings: {lr: [0.0001, 0]}}
metrics: [accuracy, marker-success, refreshed]
