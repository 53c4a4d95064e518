"""The app's model, data and training loop. Nothing here knows of unlearning."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

CLIENTS = 3


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(288, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def part(number: int) -> tuple[Tensor, Tensor]:
    """Parts 0 to 2 are the clients'. The last is the server's."""
    digits = load_digits()
    images = torch.tensor(digits.images / 16).float()[:, None]
    rows = slice(number, None, CLIENTS + 1)
    return images[rows], torch.tensor(digits.target)[rows]


def fit(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(4):
        for x, y in DataLoader(TensorDataset(images, labels), 32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
