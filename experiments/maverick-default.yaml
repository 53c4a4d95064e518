# The default method on the federations and requests of maverick-table-1.yaml, whose models it shares.
title: The default method on Table 1's requests
mode: federated
datasets: [bloodmnist, dermamnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
  class: {request: {client: client-4, class: 1}}
  client: {request: {client: client-0, all: true}}
methods: [retrain, maverick]
metrics: [retain-accuracy, forget-accuracy, mia-rate, accuracy, marker-success, marked-accuracy, class-recall, original-head, refreshed]
