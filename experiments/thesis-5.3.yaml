# Savelli (2024), Table 5.3.
# --set data-dir=PATH names the folder of custom_train_dataset.csv.
title: "Table 5.3: unlearning methods on MMUFAC"
datasets: mmufac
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
  original: {forgetting-score: 0.067, f1: 0.492}
  retrain: {forgetting-score: 0.024, f1: 0.440, seconds: 258}
  thesis, tf 0.2, sf 0.3: {forgetting-score: 0.063, f1: 0.450, seconds: 5}
  thesis without SBS and SBC, tf 0.2: {forgetting-score: 0.072, f1: 0.472, seconds: 1}
  thesis, tf 0.2, sf 0.5: {forgetting-score: 0.057, f1: 0.409, seconds: 5}
  thesis, tf 0.2, sf 0.7: {forgetting-score: 0.033, f1: 0.359, seconds: 5}
  thesis, tf 0.2, sf 0.9: {forgetting-score: 0.028, f1: 0.327, seconds: 5}
  thesis, tf 0.4, sf 0.3: {forgetting-score: 0.067, f1: 0.448, seconds: 5}
  thesis without SBS and SBC, tf 0.4: {forgetting-score: 0.072, f1: 0.469, seconds: 3}
  thesis, tf 0.4, sf 0.5: {forgetting-score: 0.053, f1: 0.419, seconds: 5}
  thesis, tf 0.4, sf 0.7: {forgetting-score: 0.042, f1: 0.365, seconds: 6}
  thesis, tf 0.4, sf 0.9: {forgetting-score: 0.031, f1: 0.341, seconds: 6}
  thesis, tf 0.6, sf 0.3: {forgetting-score: 0.067, f1: 0.449, seconds: 7}
  thesis without SBS and SBC, tf 0.6: {forgetting-score: 0.072, f1: 0.469, seconds: 4}
  thesis, tf 0.6, sf 0.5: {forgetting-score: 0.061, f1: 0.427, seconds: 7}
  thesis, tf 0.6, sf 0.7: {forgetting-score: 0.049, f1: 0.383, seconds: 7}
  thesis, tf 0.6, sf 0.9: {forgetting-score: 0.033, f1: 0.353, seconds: 6}
  thesis, tf 0.8, sf 0.3: {forgetting-score: 0.072, f1: 0.452, seconds: 8}
  thesis without SBS and SBC, tf 0.8: {forgetting-score: 0.076, f1: 0.472, seconds: 5}
  thesis, tf 0.8, sf 0.5: {forgetting-score: 0.058, f1: 0.431, seconds: 8}
  thesis, tf 0.8, sf 0.7: {forgetting-score: 0.047, f1: 0.393, seconds: 7}
  thesis, tf 0.8, sf 0.9: {forgetting-score: 0.033, f1: 0.364, seconds: 8}
  bad-teacher: {forgetting-score: 0.073, f1: 0.472, seconds: 10}
  scrub: {forgetting-score: 0.068, f1: 0.477, seconds: 21}
  finetune: {forgetting-score: 0.064, f1: 0.482, seconds: 18}
  neggrad: {forgetting-score: 0.008, f1: 0.242, seconds: 31}
  advanced-neggrad: {forgetting-score: 0.055, f1: 0.423, seconds: 35}
  cf-k: {forgetting-score: 0.060, f1: 0.488, seconds: 16}
  unsir 1: {forgetting-score: 0.058, f1: 0.336, seconds: 2}
  unsir 2: {forgetting-score: 0.042, f1: 0.429, seconds: 11}
