# Savelli (2024), Table 5.6.
# --set data-dir=PATH names a folder with train/ and test/ class folders; without it, it is downloaded.
title: "Table 5.6: the original, unlearned and retrained model on MUCifar-100"
datasets: mucifar-100
seeds: [0, 1, 2]
methods:
  - sbs-sbc
  - method: sbs-sbc
    name: thesis
    settings: {recipe: thesis, tf: 0.8, sf: 0.9}
published:
  original: {forgetting-score: 0.105, f1: 0.660}
  retrain: {forgetting-score: 0.003, f1: 0.653, seconds: 420}
  thesis: {forgetting-score: 0.021, f1: 0.398, seconds: 14}
