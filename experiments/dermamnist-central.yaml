# --set dataset=FILE.npz takes a file in place of the download.
title: The centralized job on DermaMNIST
datasets: dermamnist
seeds: [0, 1, 2]
methods:
  - sbs-sbc
  - {method: sbs-sbc, name: without SBS, settings: {sbs: false}}
  - {method: sbs-sbc, name: without SBC, settings: {sbc: false}}
  - {method: sbs-sbc, name: thesis, settings: {recipe: thesis}}
  - maverick
