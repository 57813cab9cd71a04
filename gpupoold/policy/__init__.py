"""Every decision, with no I/O and no clock. Start at `core.py`, which runs the rest.

From the bottom up: `state` knows who holds what, `demand` what tenants wait for, `fit` whether a
pod fits a node, `reclaim` which borrowers leave for a tenant, `specs` which workloads may run,
`lending` which borrowers start or leave for any other cause, and `report` what people are told.
"""
