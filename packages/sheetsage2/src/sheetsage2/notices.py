"""Remarks for the user: one line for each kind, however often it arises."""

from collections import Counter


class Notices:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, float] = {}

    def add(self, message: str, seconds: float | None = None) -> None:
        """Note that something happened, at this time in the recording if it has one."""
        self._counts[message] += 1
        if seconds is not None:
            self._first[message] = min(seconds, self._first.get(message, seconds))

    def lines(self) -> list[str]:
        return [message + self._detail(message, count) for message, count in self._counts.items()]

    def _detail(self, message: str, count: int) -> str:
        if message not in self._first:
            return f" ({count:,} times)" if count > 1 else ""
        place = f"at {self._first[message]:.2f} s"
        return f" ({count:,} times, first {place})" if count > 1 else f" ({place})"
