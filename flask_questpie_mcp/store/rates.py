"""Rate limits, counted in fixed windows that open at a bucket's first call."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import ConfigurationError


@dataclass(frozen=True)
class Rate:
    amount: int
    seconds: int

    def key(self, bucket: str) -> str:
        """Return the name of a bucket's counter."""
        return f"rate:{self.amount}/{self.seconds * 1000}:{bucket}"


def parse_rates(text: str | None) -> list[Rate]:
    """Parse ``MCP_RATE_LIMIT``."""
    if not text:
        return []

    from limits import parse_many

    try:
        rates = {Rate(item.amount, item.get_expiry()) for item in parse_many(text)}
    except ValueError:
        rates = set()

    if not rates or not all(rate.amount for rate in rates):
        raise ConfigurationError(
            "MCP_RATE_LIMIT must be a rate above zero, such as '120/minute' or"
            f" '5/second; 1000/day', not {text!r}."
        )

    # Shortest first, so that a refused burst doesn't use up the day's calls.
    return sorted(rates, key=lambda rate: (rate.seconds, rate.amount))
