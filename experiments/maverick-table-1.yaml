# Ong and Chan (2025), Table 1. The three scenarios share one federation a seed.
# maverick-search.yaml chose the baselines' settings. maverick-default.yaml has our own method.
title: "Table 1: fidelity, effectiveness and privacy"
mode: federated
datasets: [bloodmnist, dermamnist]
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
metrics: [retain-accuracy, forget-accuracy, mia-rate, accuracy, marker-success, marked-accuracy, class-recall, original-head, refreshed]
published:
  bloodmnist, sample, original: {retain-accuracy: 0.9317 ± 0.0125, forget-accuracy: 0.9153 ± 0.0149, mia-rate: 0.9553 ± 0.0087}
  bloodmnist, sample, retrain: {retain-accuracy: 0.9332 ± 0.0107, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0559 ± 0.0091}
  bloodmnist, sample, fed-finetune: {retain-accuracy: 0.9447 ± 0.0155, forget-accuracy: 0.3759 ± 0.0115, mia-rate: 0.4335 ± 0.0079}
  bloodmnist, sample, fedcdp: {retain-accuracy: 0.8034 ± 0.0166, forget-accuracy: 0.2079 ± 0.0148, mia-rate: 0.3161 ± 0.0064}
  bloodmnist, sample, fedrecovery: {retain-accuracy: 0.9285 ± 0.0115, forget-accuracy: 0.0156 ± 0.0026, mia-rate: 0.0976 ± 0.0069}
  bloodmnist, sample, maverick-paper: {retain-accuracy: 0.9254 ± 0.0138, forget-accuracy: 0.0043 ± 0.0005, mia-rate: 0.0615 ± 0.0031}
  bloodmnist, class, original: {retain-accuracy: 0.9541 ± 0.0079, forget-accuracy: 0.9773 ± 0.0094, mia-rate: 0.9517 ± 0.0103}
  bloodmnist, class, retrain: {retain-accuracy: 0.9692 ± 0.0051, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0307 ± 0.0025}
  bloodmnist, class, fed-finetune: {retain-accuracy: 0.9605 ± 0.0048, forget-accuracy: 0.5821 ± 0.0071, mia-rate: 0.5745 ± 0.0130}
  bloodmnist, class, fedcdp: {retain-accuracy: 0.9503 ± 0.0020, forget-accuracy: 0.0072 ± 0.0002, mia-rate: 0.0401 ± 0.0037}
  bloodmnist, class, fedrecovery: {retain-accuracy: 0.6927 ± 0.0174, forget-accuracy: 0.2761 ± 0.0063, mia-rate: 0.3048 ± 0.0090}
  bloodmnist, class, maverick-paper: {retain-accuracy: 0.9424 ± 0.0053, forget-accuracy: 0.0049 ± 0.0001, mia-rate: 0.0326 ± 0.0043}
  bloodmnist, client, original: {retain-accuracy: 0.9121 ± 0.0116, forget-accuracy: 0.9283 ± 0.0062, mia-rate: 0.9671 ± 0.0128}
  bloodmnist, client, retrain: {retain-accuracy: 0.9190 ± 0.0241, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0578 ± 0.0051}
  bloodmnist, client, fed-finetune: {retain-accuracy: 0.9338 ± 0.0153, forget-accuracy: 0.4238 ± 0.0082, mia-rate: 0.5257 ± 0.0120}
  bloodmnist, client, fedcdp: {retain-accuracy: 0.7958 ± 0.0107, forget-accuracy: 0.2529 ± 0.0144, mia-rate: 0.3985 ± 0.0152}
  bloodmnist, client, fedrecovery: {retain-accuracy: 0.8954 ± 0.0109, forget-accuracy: 0.0195 ± 0.0027, mia-rate: 0.1095 ± 0.0033}
  bloodmnist, client, maverick-paper: {retain-accuracy: 0.8833 ± 0.0164, forget-accuracy: 0.0053 ± 0.0009, mia-rate: 0.0673 ± 0.0052}
  dermamnist, sample, original: {retain-accuracy: 0.8163 ± 0.0127, forget-accuracy: 0.9318 ± 0.0165, mia-rate: 0.9305 ± 0.0093}
  dermamnist, sample, retrain: {retain-accuracy: 0.8097 ± 0.0171, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0649 ± 0.0073}
  dermamnist, sample, fed-finetune: {retain-accuracy: 0.8183 ± 0.0120, forget-accuracy: 0.5405 ± 0.0104, mia-rate: 0.6284 ± 0.0078}
  dermamnist, sample, fedcdp: {retain-accuracy: 0.6744 ± 0.0079, forget-accuracy: 0.1736 ± 0.0163, mia-rate: 0.3015 ± 0.0066}
  dermamnist, sample, fedrecovery: {retain-accuracy: 0.8030 ± 0.0174, forget-accuracy: 0.0135 ± 0.0011, mia-rate: 0.0932 ± 0.0072}
  dermamnist, sample, maverick-paper: {retain-accuracy: 0.7935 ± 0.0162, forget-accuracy: 0.0054 ± 0.0007, mia-rate: 0.0731 ± 0.0058}
  dermamnist, class, original: {retain-accuracy: 0.8252 ± 0.0055, forget-accuracy: 0.8088 ± 0.0030, mia-rate: 0.9062 ± 0.0064}
  dermamnist, class, retrain: {retain-accuracy: 0.8039 ± 0.0085, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0260 ± 0.0018}
  dermamnist, class, fed-finetune: {retain-accuracy: 0.8138 ± 0.0037, forget-accuracy: 0.5369 ± 0.0175, mia-rate: 0.4044 ± 0.0162}
  dermamnist, class, fedcdp: {retain-accuracy: 0.7931 ± 0.0073, forget-accuracy: 0.0051 ± 0.0005, mia-rate: 0.0517 ± 0.0046}
  dermamnist, class, fedrecovery: {retain-accuracy: 0.5551 ± 0.0059, forget-accuracy: 0.3140 ± 0.0073, mia-rate: 0.3416 ± 0.0094}
  dermamnist, class, maverick-paper: {retain-accuracy: 0.7918 ± 0.0063, forget-accuracy: 0.0018 ± 0.0002, mia-rate: 0.0049 ± 0.0031}
  dermamnist, client, original: {retain-accuracy: 0.7836 ± 0.0092, forget-accuracy: 0.9533 ± 0.0298, mia-rate: 0.9527 ± 0.0163}
  dermamnist, client, retrain: {retain-accuracy: 0.7934 ± 0.0149, forget-accuracy: 0.0000 ± 0.0000, mia-rate: 0.0605 ± 0.0059}
  dermamnist, client, fed-finetune: {retain-accuracy: 0.8098 ± 0.0165, forget-accuracy: 0.5960 ± 0.0194, mia-rate: 0.6538 ± 0.0096}
  dermamnist, client, fedcdp: {retain-accuracy: 0.6595 ± 0.0157, forget-accuracy: 0.1945 ± 0.0211, mia-rate: 0.3559 ± 0.0094}
  dermamnist, client, fedrecovery: {retain-accuracy: 0.7759 ± 0.0149, forget-accuracy: 0.0163 ± 0.0019, mia-rate: 0.1132 ± 0.0071}
  dermamnist, client, maverick-paper: {retain-accuracy: 0.7617 ± 0.0093, forget-accuracy: 0.0067 ± 0.0005, mia-rate: 0.0792 ± 0.0049}
