"""Field declarations, and the checks, converters and CRD schemas that are made from them."""
