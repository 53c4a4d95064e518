# Ong and Chan (2025), Fig. 3. Its rows are those of maverick-table-1.yaml and maverick-default.yaml.
title: "Fig. 3: Grad-CAM"
mode: federated
datasets: [bloodmnist, dermamnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
  class: {request: {client: client-4, class: 1}}
methods:
  - retrain
  - fed-finetune
  - maverick-paper
  - maverick
metrics: [marker-success, class-recall, attention]
