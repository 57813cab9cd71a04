"""The data that all other packages pass around.

`resources` declares the custom resources in the terms of `schema`. `records` are what is kept of
other objects, `start` is the decision to run a replica, and `sync` is the hub's protocol.
`opt_outs` are the labels and annotations by which an owner withholds a node or a pool.
`moment` is a time that a user typed.
"""

from typing import Any

Json = dict[str, Any]
