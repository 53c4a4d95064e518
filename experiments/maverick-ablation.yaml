# Takes back each of our changes to Maverick in turn.
title: What each change to Maverick does
mode: federated
datasets: [bloodmnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
  class: {request: {client: client-4, class: 1}}
  client: {request: {client: client-0, all: true}}
methods:
  - maverick
  - method: maverick
    scenarios: [sample, class]
    settings: {without: [masking, stand-ins, refresh, anchors, covariance]}
  - {method: maverick, name: "maverick, without noise", scenarios: [sample, class], settings: {sigma: 0}}
  - {method: maverick, scenarios: class, settings: {without: [closing]}}
  - {method: maverick, scenarios: client, settings: {without: [sorting]}}
metrics: [accuracy, forget-accuracy, marker-success, marked-accuracy, class-recall, original-head, probe, refreshed]
