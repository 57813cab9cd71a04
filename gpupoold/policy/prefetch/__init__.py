"""Pulls images and fetches weights before a pool opens.

`openings` says which pools are about to, `likely` where their replicas will then go, and
`rounds` which of those nodes is next. `prefetcher` starts the pods that prepare them, and stops
those that end or that `hindrances` objects to.
"""
