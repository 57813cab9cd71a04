"""Kueue. With topologies, it counts borrowers' room as used, so jobs stay queued.

`backlog` keeps the queued Workloads in order. `assignments` picks those that Kueue would admit, by
`flavors`, `quota` and `queues`. `jobs` turns each of those, and admitted ones, into a demand.
"""
