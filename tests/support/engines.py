"""A workload with a custom engine, and what a kubelet makes of a borrower's pod."""

import json
import re

import msgspec

from gpupoold.objects.pods import Pod, read_borrower


def custom(**described):
    """The fields of such a workload's spec."""
    described = {"command": ["serve"], **described}
    return {"engine": "custom", "image": "example.org/server:1", "customEngine": described}


def expanded(container, **others):
    """Its command line and its literal variables, after the kubelet has expanded `$(NAME)`."""
    variables = dict(others)

    def expand(text):
        return re.sub(
            r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text
        )

    for each in container["env"]:
        if "value" in each:
            variables[each["name"]] = expand(each["value"])
    return [expand(word) for word in (*container["command"], *container["args"])], variables


def read_back(pod):
    """As the operator and the gateway read it."""
    return read_borrower(msgspec.json.decode(json.dumps(pod), type=Pod), "lilac-system")
