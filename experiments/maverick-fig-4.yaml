# Ong and Chan (2025), Fig. 4. Its rows are those of maverick-table-1.yaml and maverick-default.yaml; time them on an idle machine.
title: "Fig. 4: run time"
mode: federated
datasets: [bloodmnist, dermamnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
methods:
  - retrain
  - fed-finetune
  - {method: fedcdp, settings: {share: 0.3, rounds: 1}}
  - {method: fedrecovery, settings: {scale: 5}}
  - {method: fedquit, settings: {lr: 0.00003, epochs: 3}}
  - {method: pga, settings: {clip: 0.00001, lr: 300}}
  - maverick-paper
  - maverick
metrics: [seconds]
published:
  maverick-paper: {seconds: 8 to 45 times as fast as the baselines}
