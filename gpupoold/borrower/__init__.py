"""The one description of a borrower's pod.

`record` plans it for the ledger, `manifest` renders that plan, and `scripts` run inside it.
"""
