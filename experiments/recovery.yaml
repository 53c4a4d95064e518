# The published figures of fedquit and pga include recovery rounds, so here each method gets two.
title: After two recovery rounds
mode: federated
datasets: [bloodmnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
methods:
  - {method: fedcdp, settings: {share: 0.3, rounds: 1}, options: {recovery-rounds: 2}}
  - {method: fedrecovery, settings: {scale: 5}, options: {recovery-rounds: 2}}
  - {method: fedquit, settings: {lr: 0.00003, epochs: 3}, options: {recovery-rounds: 2}}
  - {method: pga, settings: {clip: 0.00001, lr: 300}, options: {recovery-rounds: 2}}
  - {method: maverick-paper, options: {recovery-rounds: 2}}
  - {method: maverick, options: {recovery-rounds: 2}}
metrics: [accuracy, marker-success, marked-accuracy]
