"""Decides which engines to replace because they are ready and yet generate nothing."""

from collections import Counter
from collections.abc import Mapping

from gpupoold.policy.reasons import Why
from gpupoold.policy.state.ledger import Drain, Ledger
from gpupoold.settings.units import format_duration

PERIOD = 300.0  # in which a workload loses at most a quarter of its replicas this way, or one


class Hangs:
    def __init__(self, ledger: Ledger, patience: float) -> None:
        self._ledger = ledger
        self._patience = patience
        self._suspects: dict[str, tuple[float, float | None]] = {}  # since when, and its tokens
        self._replaced: list[tuple[float, str]] = []  # when, and of which workload

    def observe(self, tokens: Mapping[str, float | None], now: float) -> list[Drain]:
        """Takes each borrower that a gateway reports, and its engine's count of tokens if any.

        An engine whose count moves is only slow, or is serving other gateways.
        """
        before, self._suspects, drains = self._suspects, {}, list[Drain]()
        budgets = self._budgets(now) if tokens and self._patience else {}
        for name, count in tokens.items() if budgets else ():
            if not (borrower := self._ledger.live.get(name)):
                continue
            since, last = before.get(name, (now, count))
            if None not in (count, last) and count != last:
                since = now
            self._suspects[name] = since, last if count is None else count
            if now - since >= self._patience and budgets[borrower.workload] > 0:
                budgets[borrower.workload] -= 1
                self._replaced.append((now, borrower.workload))
                drains.append(Drain(borrower, Why.HUNG(format_duration(self._patience))))
        return drains

    def _budgets(self, now: float) -> dict[str, int]:
        """A start can outlast the period, so replicas that are not ready count as spent too."""
        self._replaced = [(at, name) for at, name in self._replaced if now - at < PERIOD]
        live = self._ledger.live.values()
        replaced = Counter(name for _, name in self._replaced)
        spent = replaced | Counter(each.workload for each in live if not each.ready)
        replicas = Counter(each.workload for each in live)
        return {name: max(1, count // 4) - spent[name] for name, count in replicas.items()}
