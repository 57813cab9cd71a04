"""`run --dry-run`: the operator's own loops, with imaginary borrowers in place of its writes.

`driver` holds the parts. `imaginary` stands in for the cluster, `admission` and `quota` find out
whether the real one would take the pods, and `tally` keeps what the summary tells of the past.
"""
