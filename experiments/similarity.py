"""Similarity-Based Sampling at CelebA's size: 160,000 x 4,000 features of 512 dimensions."""

import resource
import time

import torch

from fedunlearn.benchmark.provenance import processor
from fedunlearn.methods.blocks.similarity import most_similar

RETAINED, FORGOTTEN, DIMENSIONS = 160_000, 4_000, 512
TF, SF = 0.8, 0.9


def main() -> None:
    torch.manual_seed(0)
    # Not negative, as features after a ReLU are.
    retain, forget = (torch.randn(count, DIMENSIONS).relu_() for count in (RETAINED, FORGOTTEN))
    started = time.perf_counter()
    chosen = most_similar(retain, forget, k=round(TF * SF * RETAINED))
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    print(f"{len(chosen):,} entries in {seconds:.1f} s; the process peaked at {peak / 1e6:.2f} GB.")
    print(processor())


if __name__ == "__main__":
    main()
