# Savelli (2024), Table 5.5.
# --set data-dir=PATH names a folder with train/ and test/ class folders; without it, it is downloaded.
title: "Table 5.5: unlearning methods on MUCifar-100"
datasets: mucifar-100
seeds: [0, 1, 2]
methods:
  - sbs-sbc
  - method: sbs-sbc
    name: thesis
    settings: {recipe: thesis, tf: [0.2, 0.4, 0.6, 0.8], sf: [0.3, 0.5, 0.7, 0.9]}
  - method: sbs-sbc
    name: thesis without SBS and SBC
    settings: {recipe: thesis, sbs: false, sbc: false, tf: [0.2, 0.4, 0.6, 0.8]}
  - method: bad-teacher
    settings: {share: 1}
  - scrub
  - finetune
  - neggrad
  - advanced-neggrad
  - cf-k
  - {method: unsir, name: unsir 1, settings: {repair-epochs: 0}}
  - {method: unsir, name: unsir 2}
published:
  original: {forgetting-score: 0.105, f1: 0.660}
  retrain: {forgetting-score: 0.003, f1: 0.653, seconds: 420}
  thesis, tf 0.2, sf 0.3: {forgetting-score: 0.075, f1: 0.598, seconds: 10}
  thesis without SBS and SBC, tf 0.2: {forgetting-score: 0.101, f1: 0.668, seconds: 2}
  thesis, tf 0.2, sf 0.5: {forgetting-score: 0.064, f1: 0.543, seconds: 10}
  thesis, tf 0.2, sf 0.7: {forgetting-score: 0.043, f1: 0.473, seconds: 10}
  thesis, tf 0.2, sf 0.9: {forgetting-score: 0.022, f1: 0.367, seconds: 10}
  thesis, tf 0.4, sf 0.3: {forgetting-score: 0.075, f1: 0.609, seconds: 11}
  thesis without SBS and SBC, tf 0.4: {forgetting-score: 0.102, f1: 0.666, seconds: 3}
  thesis, tf 0.4, sf 0.5: {forgetting-score: 0.067, f1: 0.547, seconds: 11}
  thesis, tf 0.4, sf 0.7: {forgetting-score: 0.048, f1: 0.490, seconds: 11}
  thesis, tf 0.4, sf 0.9: {forgetting-score: 0.024, f1: 0.389, seconds: 11}
  thesis, tf 0.6, sf 0.3: {forgetting-score: 0.077, f1: 0.608, seconds: 13}
  thesis without SBS and SBC, tf 0.6: {forgetting-score: 0.100, f1: 0.666, seconds: 5}
  thesis, tf 0.6, sf 0.5: {forgetting-score: 0.068, f1: 0.555, seconds: 13}
  thesis, tf 0.6, sf 0.7: {forgetting-score: 0.046, f1: 0.489, seconds: 13}
  thesis, tf 0.6, sf 0.9: {forgetting-score: 0.025, f1: 0.393, seconds: 13}
  thesis, tf 0.8, sf 0.3: {forgetting-score: 0.078, f1: 0.617, seconds: 14}
  thesis without SBS and SBC, tf 0.8: {forgetting-score: 0.099, f1: 0.665, seconds: 6}
  thesis, tf 0.8, sf 0.5: {forgetting-score: 0.068, f1: 0.557, seconds: 14}
  thesis, tf 0.8, sf 0.7: {forgetting-score: 0.046, f1: 0.494, seconds: 14}
  thesis, tf 0.8, sf 0.9: {forgetting-score: 0.021, f1: 0.398, seconds: 14}
  bad-teacher: {forgetting-score: 0.098, f1: 0.663, seconds: 7}
  scrub: {forgetting-score: 0.099, f1: 0.664, seconds: 33}
  finetune: {forgetting-score: 0.108, f1: 0.679, seconds: 31}
  neggrad: {forgetting-score: 0.011, f1: 0.004, seconds: 53}
  advanced-neggrad: {forgetting-score: 0.037, f1: 0.544, seconds: 60}
  cf-k: {forgetting-score: 0.103, f1: 0.672, seconds: 29}
  unsir 1: {forgetting-score: 0.044, f1: 0.421, seconds: 3}
  unsir 2: {forgetting-score: 0.100, f1: 0.663, seconds: 18}
