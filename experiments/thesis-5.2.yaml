# Savelli (2024), Table 5.2.
# --set data-dir=PATH names a folder with img_align_celeba/, list_attr_celeba.txt and identity_CelebA.txt.
title: "Table 5.2: the original, unlearned and retrained model on MUCelebA"
datasets: muceleba
seeds: [0, 1, 2]
methods:
  - sbs-sbc
  - method: sbs-sbc
    name: thesis
    settings: {recipe: thesis, tf: 0.6, sf: 0.7}
published:
  original: {forgetting-score: 0.031, f1: 0.842}
  retrain: {forgetting-score: 0.019, f1: 0.821, seconds: 4800}
  thesis: {forgetting-score: 0.001, f1: 0.817, seconds: 149}
