"""Field declarations (`fields`), and the checks, converters and CRD schemas made from them."""
