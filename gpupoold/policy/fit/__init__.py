"""Whether a tenant's pods fit on a node. `filters` lists the filters, which have a file each."""
