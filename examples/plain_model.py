"""Unlearn a class from a plain torch module, and audit the result. No Flower is involved."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fedunlearn


def trained(inputs: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    hidden = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


digits = load_digits()
inputs, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
is_held_out = torch.arange(len(labels)) % 4 == 0
forget, retain, unseen = (
    (inputs[rows], labels[rows])
    for rows in (~is_held_out & (labels == 3), ~is_held_out & (labels != 3), is_held_out)
)
model = trained(inputs[~is_held_out], labels[~is_held_out])

outcome = fedunlearn.unlearn(model, forget=forget, retain=retain, unseen=unseen, gone=[3])
print(f"Unlearned: {outcome.verdict}. {outcome.reasons[0]}")
print(f"Other classes: {outcome.accuracy_before:.1%} -> {outcome.accuracy_after:.1%}")

retrained = trained(*retain)
for name, candidate in {"The unchanged model": model, "The unlearned model": outcome.model}.items():
    evidence = fedunlearn.audit(
        model, candidate, forget=forget, retain=retain, unseen=unseen, gone=[3], retrained=retrained
    )
    print(f"{name}, against a retrained one: {evidence.verdict}. {evidence.reasons[0]}")
