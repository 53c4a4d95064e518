# NOT RUN. Table 1 on PathMNIST, at 28 px.
title: "Table 1 on PathMNIST"
mode: federated
datasets: [pathmnist]
seeds: [0, 1, 2]
settings:
  recipe: plain
  store-updates: true
  scenario: {marker: {share: 0.4}}
scenarios:
  sample: {request: {client: client-0, marked: true}}
  class: {request: {client: client-4, class: 1}}
  client: {request: {client: client-0, all: true}}
methods:
  - retrain
  - fed-finetune
  - {method: fedcdp, scenarios: [sample, client], settings: {share: 0.3, rounds: 1}}
  - {method: fedcdp, scenarios: class, settings: {share: 0.15, rounds: 1}}
  - {method: fedrecovery, settings: {scale: 5}}
  - {method: fedquit, settings: {lr: 0.00003, epochs: 3}}
  - {method: pga, scenarios: [sample, client], settings: {clip: 0.00001, lr: 300}}
  - {method: pga, scenarios: class, settings: {lr: 0.001}}
  - maverick-paper
  - maverick
metrics: [retain-accuracy, forget-accuracy, mia-rate, accuracy, marker-success, marked-accuracy, class-recall, original-head, refreshed]
published:
  pathmnist, sample, original: {retain-accuracy: 0.9137 ± 0.0116, forget-accuracy: 0.9048 ± 0.0092, mia-rate: 0.9251 ± 0.0113}
  pathmnist, sample, retrain: {retain-accuracy: 0.9250 ± 0.0110, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0869 ± 0.0065}
  pathmnist, sample, fed-finetune: {retain-accuracy: 0.9304 ± 0.0105, forget-accuracy: 0.4613 ± 0.0172, mia-rate: 0.5549 ± 0.0128}
  pathmnist, sample, fedcdp: {retain-accuracy: 0.7019 ± 0.0152, forget-accuracy: 0.2262 ± 0.0116, mia-rate: 0.3805 ± 0.0133}
  pathmnist, sample, fedrecovery: {retain-accuracy: 0.9014 ± 0.0096, forget-accuracy: 0.0235 ± 0.0116, mia-rate: 0.1343 ± 0.0062}
  pathmnist, sample, maverick-paper: {retain-accuracy: 0.8943 ± 0.0149, forget-accuracy: 0.0071 ± 0.0002, mia-rate: 0.1004 ± 0.0074}
  pathmnist, class, original: {retain-accuracy: 0.9204 ± 0.0038, forget-accuracy: 0.9803 ± 0.0065, mia-rate: 0.9755 ± 0.0141}
  pathmnist, class, retrain: {retain-accuracy: 0.9491 ± 0.0020, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0607 ± 0.0062}
  pathmnist, class, fed-finetune: {retain-accuracy: 0.9539 ± 0.0082, forget-accuracy: 0.5284 ± 0.0274, mia-rate: 0.4535 ± 0.0059}
  pathmnist, class, fedcdp: {retain-accuracy: 0.9148 ± 0.0074, forget-accuracy: 0.0092 ± 0.0003, mia-rate: 0.0813 ± 0.0029}
  pathmnist, class, fedrecovery: {retain-accuracy: 0.7938 ± 0.0147, forget-accuracy: 0.2041 ± 0.0163, mia-rate: 0.2781 ± 0.0139}
  pathmnist, class, maverick-paper: {retain-accuracy: 0.9037 ± 0.0075, forget-accuracy: 0.0037 ± 0.0005, mia-rate: 0.0774 ± 0.0047}
  pathmnist, client, original: {retain-accuracy: 0.8913 ± 0.0151, forget-accuracy: 0.9198 ± 0.0139, mia-rate: 0.9349 ± 0.0104}
  pathmnist, client, retrain: {retain-accuracy: 0.9167 ± 0.0123, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0859 ± 0.0032}
  pathmnist, client, fed-finetune: {retain-accuracy: 0.9295 ± 0.0133, forget-accuracy: 0.4883 ± 0.0157, mia-rate: 0.5749 ± 0.0053}
  pathmnist, client, fedcdp: {retain-accuracy: 0.7319 ± 0.0236, forget-accuracy: 0.2752 ± 0.0194, mia-rate: 0.4037 ± 0.0182}
  pathmnist, client, fedrecovery: {retain-accuracy: 0.8794 ± 0.0105, forget-accuracy: 0.0285 ± 0.0194, mia-rate: 0.1463 ± 0.0045}
  pathmnist, client, maverick-paper: {retain-accuracy: 0.8708 ± 0.0126, forget-accuracy: 0.0080 ± 0.0003, mia-rate: 0.1096 ± 0.0022}
