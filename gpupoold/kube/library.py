"""Imports kubernetes-asyncio's loaders of credentials, and nothing else.

Its index modules load a class for every API type. None is used, and they would cost each command
35 MiB and 0.25 s of CPU, so those modules are replaced with empty ones.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING

_INDEXES = ("kubernetes_asyncio", "kubernetes_asyncio.client", "kubernetes_asyncio.client.models")

if not TYPE_CHECKING and _INDEXES[0] not in sys.modules:
    for _name in _INDEXES:
        sys.modules[_name] = importlib.util.module_from_spec(importlib.util.find_spec(_name))
    from kubernetes_asyncio.client.api_client import ApiClient
    from kubernetes_asyncio.client.configuration import Configuration

    # All that its config package takes from the index.
    vars(sys.modules[_INDEXES[1]]).update(ApiClient=ApiClient, Configuration=Configuration)

from kubernetes_asyncio import config  # noqa: E402
from kubernetes_asyncio.client.configuration import Configuration  # noqa: E402

__all__ = ["Configuration", "config"]
