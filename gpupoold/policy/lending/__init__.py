"""Which borrowers start, and which leave for any cause but a waiting tenant.

A plan reads one `Snapshot`. `limits` first drains what must go, and `planner` hands out the rest.
"""
