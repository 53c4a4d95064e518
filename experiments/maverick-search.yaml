# Chooses the settings of maverick-table-1.yaml, on validation data. Each method gets six settings;
# the printed recipe gets more, and its learning-rate-0 controls. The one with the highest accuracy
# minus marker success, or minus class recall, is taken. A withdrawal takes the sample's.
title: The search for each method's settings
mode: federated
datasets: [bloodmnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
  measure-on: validation
scenarios:
  sample: {request: {client: client-0, marked: true}}
  class: {request: {client: client-4, class: 1}}
methods:
  - {method: maverick, settings: {step: [0.3, 0.6, 1.0], anchor-weight: [5, 20]}}
  - {method: fedquit, settings: {lr: [0.00001, 0.00003, 0.0001], epochs: [1, 3]}}
  # Marked records have almost no gradient, so as published it does not move. A tiny clip with a
  # large rate gives steps of a fixed length instead.
  - {method: pga, name: pga as published, scenarios: sample}
  - {method: pga, scenarios: sample, settings: {clip: 0.00001, lr: [300, 1000, 3000], stop-accuracy: [0.12, 0.5]}}
  - {method: pga, scenarios: class, settings: {lr: [0.0001, 0.001, 0.01], stop-accuracy: [0.12, 0.5]}}
  - {method: fedcdp, settings: {share: [0.05, 0.15, 0.3], rounds: [0, 1]}}
  # It removes a client's updates whatever the request, so one scenario tells all.
  - {method: fedrecovery, scenarios: sample, settings: {scale: [1, 2, 3, 5, 10, 30]}}
  - method: maverick-paper
    name: printed, SGD
    settings: {lr: [0, 0.0001, 0.01, 1], batch-norm: [train, frozen]}
  - method: maverick-paper
    name: printed, Adam
    settings: {optimizer: adam, lr: [0.00001, 0.0001, 0.001], batch-norm: frozen}
  - method: maverick-paper
    name: frozen branch, Adam
    settings: {frozen-branch: true, optimizer: adam, lr: [0, 0.0001], batch-norm: train}
  # The released code confines the noise to the marker, so these rows are told where it is.
  - method: maverick-paper
    name: frozen branch, on the marker, Adam
    scenarios: sample
    settings:
      frozen-branch: true
      region: {row: 2, column: 2, size: 5}
      optimizer: adam
      batch-norm: frozen
      mean: [0, 3]
      lr: [0.00001, 0.0001]
metrics: [accuracy, forget-accuracy, marker-success, class-recall, refreshed]
