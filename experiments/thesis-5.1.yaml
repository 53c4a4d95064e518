# Savelli (2024), Table 5.1.
# --set data-dir=PATH names a folder with img_align_celeba/, list_attr_celeba.txt and identity_CelebA.txt.
title: "Table 5.1: unlearning methods on MUCelebA"
datasets: muceleba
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
  original: {forgetting-score: 0.031, f1: 0.842}
  retrain: {forgetting-score: 0.019, f1: 0.821, seconds: 4800}
  thesis, tf 0.2, sf 0.3: {forgetting-score: 0.008, f1: 0.835, seconds: 138}
  thesis without SBS and SBC, tf 0.2: {forgetting-score: 0.022, f1: 0.841, seconds: 32}
  thesis, tf 0.2, sf 0.5: {forgetting-score: 0.002, f1: 0.822, seconds: 145}
  thesis, tf 0.2, sf 0.7: {forgetting-score: 0.009, f1: 0.804, seconds: 148}
  thesis, tf 0.2, sf 0.9: {forgetting-score: 0.005, f1: 0.777, seconds: 146}
  thesis, tf 0.4, sf 0.3: {forgetting-score: 0.007, f1: 0.837, seconds: 149}
  thesis without SBS and SBC, tf 0.4: {forgetting-score: 0.024, f1: 0.841, seconds: 59}
  thesis, tf 0.4, sf 0.5: {forgetting-score: 0.002, f1: 0.826, seconds: 152}
  thesis, tf 0.4, sf 0.7: {forgetting-score: 0.004, f1: 0.812, seconds: 150}
  thesis, tf 0.4, sf 0.9: {forgetting-score: 0.008, f1: 0.790, seconds: 145}
  thesis, tf 0.6, sf 0.3: {forgetting-score: 0.009, f1: 0.838, seconds: 154}
  thesis without SBS and SBC, tf 0.6: {forgetting-score: 0.023, f1: 0.840, seconds: 88}
  thesis, tf 0.6, sf 0.5: {forgetting-score: 0.005, f1: 0.828, seconds: 150}
  thesis, tf 0.6, sf 0.7: {forgetting-score: 0.001, f1: 0.817, seconds: 149}
  thesis, tf 0.6, sf 0.9: {forgetting-score: 0.005, f1: 0.807, seconds: 149}
  thesis, tf 0.8, sf 0.3: {forgetting-score: 0.007, f1: 0.836, seconds: 153}
  thesis without SBS and SBC, tf 0.8: {forgetting-score: 0.023, f1: 0.841, seconds: 114}
  thesis, tf 0.8, sf 0.5: {forgetting-score: 0.005, f1: 0.832, seconds: 152}
  thesis, tf 0.8, sf 0.7: {forgetting-score: 0.001, f1: 0.820, seconds: 150}
  thesis, tf 0.8, sf 0.9: {forgetting-score: 0.004, f1: 0.813, seconds: 150}
  bad-teacher: {forgetting-score: 0.027, f1: 0.841, seconds: 138}
  scrub: {forgetting-score: 0.034, f1: 0.838, seconds: 288}
  finetune: {forgetting-score: 0.015, f1: 0.840, seconds: 293}
  neggrad: {forgetting-score: 0.023, f1: 0.492, seconds: 666}
  advanced-neggrad: {forgetting-score: 0.019, f1: 0.492, seconds: 614}
  cf-k: {forgetting-score: 0.015, f1: 0.840, seconds: 330}
  unsir 1: {forgetting-score: 0.004, f1: 0.616, seconds: 18}
  unsir 2: {forgetting-score: 0.026, f1: 0.808, seconds: 162}
