title: Each class retired
mode: federated
datasets: [bloodmnist]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
  request: {client: client-4, class: [0, 1, 2, 3, 4, 5, 6]}
methods: [maverick]
metrics: [accuracy, class-recall, original-head, probe]
