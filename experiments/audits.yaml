# Audits of the default method, and of candidates that must be caught. The retrainings are those of
# maverick-table-1.yaml, if it has run with the same --out.
title: Audits
mode: federated
datasets: [bloodmnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
  class: {request: {client: client-4, class: 1}}
methods:
  - retrain
  - {method: maverick, audit: true}
  - {method: maverick-paper, name: BatchNorm drift alone, audit: true, scenarios: sample, settings: {lr: 0}}
  - {method: maverick, name: output closed alone, audit: true, scenarios: class, settings: {step: 0, most-steps: 1}}
metrics: [marker-success, class-recall, original-head, probe]
