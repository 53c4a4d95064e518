# Each class is dealt by a Dirichlet draw, so clients differ in size and in their classes.
title: Non-IID clients
mode: federated
datasets: [bloodmnist]
settings:
  recipe: plain
  rounds: 14
  training: {decay-after: 9}
  partition: {kind: dirichlet, alpha: 0.5}
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
  class: {request: {client: client-4, class: 1}}
  client: {request: {client: client-0, all: true}}
methods: [maverick]
metrics: [accuracy, marker-success, marked-accuracy, class-recall, original-head, refreshed]
