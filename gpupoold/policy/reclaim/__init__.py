"""Makes room for waiting tenants.

Start with `states`, then `reclaimer`. `search` finds the room, and `victims` has the one rule
for who is drained. `unschedulable` keeps those that fit nowhere, with `polls` and `sweep`. `unused`
follows those that do not take their room, with `tries`, `other_nodes` and `backoff`. `waits` keeps
the account of each wait, and decides nothing.
"""
