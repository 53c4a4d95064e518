# The marker case away from the defaults. --set dataset=PATH names the blood-cell class folders
# (Acevedo et al., 2020), at their full size.
title: The marker case on image folders
mode: federated
settings:
  recipe: plain
  clients: 5
  rounds: 6
  training: {decay-after: 4}
  holdout: {reference: 0.03}
  scenario: {marker: {share: 0.3}}
  request: {client: client-0, marked: true}
scenarios:
  ResNet18 at 64 px:
    image-size: 64
    scenario: {marker: {size: 11, row: 5, column: 5}}
  ShuffleNet V2 at 32 px:
    image-size: 32
    rounds: 10
    training: {decay-after: 7}
    model: {name: shufflenet_v2_x0_5}
methods: [maverick]
