"""How many cards a cloud's instance type has, which is all that some nodes say of their GPUs."""

import re
from functools import lru_cache

INSTANCE_TYPE = "node.kubernetes.io/instance-type"

_AWS = r"(g4dn|g5|gr?6|g6e|g7e?)\."
# The first that matches counts.
_CARDS = {
    r"g6f\.2xlarge|g4-standard-12": 1 / 4,
    r"gr?6f\.4xlarge|g4-standard-24|standard_nv18ads_a10_v5": 1 / 2,
    r"gr?6f\..*|g4-standard-6": 1 / 8,
    r"standard_nv6ads_a10_v5": 1 / 6,
    r"standard_nv12ads_a10_v5": 1 / 3,
    _AWS + r"(2|4|8|16)?xlarge|p3\.2xlarge|p5\.4xlarge": 1,
    r"standard_(nc(4|8|16)as_t4_v3|nc24ads_a100_v4|nc40ads_h100_v5|nv36adm?s_a10_v5)": 1,
    r"g7e?\.12xlarge|standard_(nc48ads_a100_v4|nc80adis_h100_v5|nv72ads_a10_v5)": 2,
    _AWS + r"(12|24)xlarge|p3\.8xlarge|standard_(nc64as_t4_v3|nc96ads_a100_v4)": 4,
    _AWS + r"(48xlarge|metal)|p[3-6][a-z0-9-]*\.[0-9]+xlarge|standard_nd96.*": 8,
}


@lru_cache(maxsize=1024)
def cards_of(instance_type: str) -> float | None:
    """Below 1 for a part of a card, and None for a type that is not known."""
    name = instance_type.lower()
    return next((cards for types, cards in _CARDS.items() if re.fullmatch(types, name)), None)
