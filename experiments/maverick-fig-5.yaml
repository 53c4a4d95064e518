# Ong and Chan (2025), Fig. 5: the printed recipe on a class, without its denominator, and over sigma.
title: "Fig. 5: the non-Lipschitz and sigma ablations"
mode: federated
datasets: [bloodmnist, dermamnist]
seeds: [0, 1, 2]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  class: {request: {client: client-4, class: 1}}
methods:
  - {method: maverick-paper, name: as printed}
  - {method: maverick-paper, name: lr 0, settings: {lr: 0}}
  - {method: maverick-paper, name: non-Lipschitz, settings: {lipschitz: false}}
  - {method: maverick-paper, name: sigma 0.01, settings: {sigma-min: 0.01, sigma-max: 0.01}}
  - {method: maverick-paper, name: sigma 0.5, settings: {sigma-min: 0.5, sigma-max: 0.5}}
  - {method: maverick-paper, name: sigma 2, settings: {sigma-min: 2, sigma-max: 2}}
metrics: [retain-accuracy, forget-accuracy, refreshed]
published:
  non-Lipschitz: {retain-accuracy: below 0.10}
