"""Whether a workload's spec may run, and what it comes to with its profile and defaults.

`workloads.resolve` asks `arguments`, `engines` and `templates`. `allowlist` judges a hub's first.
"""
