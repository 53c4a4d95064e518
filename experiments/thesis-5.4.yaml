# Savelli (2024), Table 5.4.
# --set data-dir=PATH names the folder of custom_train_dataset.csv.
title: "Table 5.4: the original, unlearned and retrained model on MMUFAC"
datasets: mmufac
seeds: [0, 1, 2]
methods:
  - sbs-sbc
  - method: sbs-sbc
    name: thesis
    settings: {recipe: thesis, tf: 0.2, sf: 0.9}
published:
  original: {forgetting-score: 0.067, f1: 0.492}
  retrain: {forgetting-score: 0.024, f1: 0.440, seconds: 258}
  thesis: {forgetting-score: 0.028, f1: 0.327, seconds: 5}
