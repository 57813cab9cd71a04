"""Decides the connection state from the outcome of syncs and the time."""

import attrs

from gpupoold.api.names import Connection

# Status holds whole seconds, so the stored moment can be this much before the real one.
_ROUNDING = 1.0


@attrs.frozen
class Watchdog:
    """Times are monotonic: once it is running, no change of the wall clock moves its deadline."""

    timeout: float
    deadline: float
    state: Connection

    @classmethod
    def resume(cls, timeout: float, now: float, *, silent_for: float, fired: bool) -> "Watchdog":
        """Carries on another process's count.

        An overdue one still waits for a sync to fail. The silence may have been the operator's
        own, and a control plane that answers at once is no reason to drain.
        """
        left = min(timeout, timeout - silent_for + _ROUNDING)
        state = Connection.DRAINING if fired and silent_for >= timeout else Connection.DEGRADED
        return cls(timeout, now + left, state)

    def succeeded(self, now: float) -> "Watchdog":
        return Watchdog(self.timeout, now + self.timeout, Connection.CONNECTED)

    def failed(self, now: float) -> "Watchdog":
        overdue = now >= self.deadline or self.state is Connection.DRAINING
        return attrs.evolve(self, state=Connection.DRAINING if overdue else Connection.DEGRADED)

    def fired(self) -> "Watchdog":
        return attrs.evolve(self, state=Connection.DRAINING)
