"""The time of day, as ledgers and receipts write it."""

from datetime import UTC, datetime, timedelta


def now() -> datetime:
    return datetime.now(UTC)


def timestamp(moment: datetime | None = None) -> str:
    """Write a moment, by default this one, in UTC. Two such texts sort as their moments do."""
    return (moment or now()).astimezone(UTC).isoformat(timespec="seconds")


def days_after(start: str, days: float) -> str:
    return timestamp(datetime.fromisoformat(start) + timedelta(days=days))
