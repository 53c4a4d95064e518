"""Figures as people read them."""

import re


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


def counted(count: int, one: str = "image", several: str | None = None) -> str:
    return f"1 {one}" if count == 1 else f"{count:,} {several or f'{one}s'}"


def natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name), name
