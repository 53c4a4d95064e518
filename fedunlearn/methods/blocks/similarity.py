"""Similarity-Based Sampling (thesis, Section 3.1.1). The cosine matrix is only seen in blocks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedunlearn.data.records import Floats, Integers

ENTRIES_A_BLOCK = 2**22


def cosine_blocks(rows: Tensor, columns: Tensor, entries: int) -> Iterator[tuple[int, Tensor]]:
    """Yield the matrix a few rows at a time, each block with the number of its first row."""
    columns, step = functional.normalize(columns), max(1, entries // len(columns))
    for start in range(0, len(rows), step):
        yield start, functional.normalize(rows[start : start + step]) @ columns.T


def most_similar(
    retain: Tensor, forget: Tensor, k: int, entries: int = ENTRIES_A_BLOCK
) -> Integers:
    """Return the retained row of each of the whole matrix's k largest entries. Rows may repeat."""
    values, rows = retain.new_empty(0), retain.new_empty(0, dtype=torch.int64)
    bar = -torch.inf
    for start, block in cosine_blocks(retain, forget, entries) if k else []:
        # Once k entries are known, only those above the least of them can matter.
        row, column = (block > bar).nonzero(as_tuple=True)
        values, rows = torch.cat([values, block[row, column]]), torch.cat([rows, start + row])
        if len(values) >= k:
            values, kept = values.topk(k, sorted=False)
            rows, bar = rows[kept], float(values.min())
    return np.sort(rows.cpu().numpy())


def with_random_remainder(
    chosen: Integers, total: int, count: int, rng: np.random.Generator
) -> Integers:
    """Fill up to `count` rows from those of `total` that were not chosen."""
    unchosen = np.setdiff1d(np.arange(total), chosen)
    return np.concatenate([chosen, rng.permutation(unchosen)[: count - len(chosen)]])


def nearest(forget: Tensor, retain: Tensor, count: int) -> tuple[Integers, Floats]:
    """For each forget record, return its nearest retained rows and their cosines, best first."""
    found = [
        block.topk(min(count, len(retain)))
        for _, block in cosine_blocks(forget, retain, ENTRIES_A_BLOCK)
    ]
    cosines, rows = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
    return rows, cosines
