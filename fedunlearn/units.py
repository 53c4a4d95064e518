"""Figures as people read them."""


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
