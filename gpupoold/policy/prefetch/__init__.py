"""Pulls images and fetches weights before a pool opens.

`openings` says which pools are about to, `likely` where their replicas will then go, and
`prefetcher` starts and stops the pods that prepare those nodes.
"""
