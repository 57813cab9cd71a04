"""Reads the nodes that a table's jobs ran on: a count, kubectl's list, or Alibaba's table."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import attrs
import msgspec

from gpupoold.api import names
from gpupoold.api.records import Node
from gpupoold.api.schema.checks import shown
from gpupoold.history.numbers import read_numbers
from gpupoold.history.sheet import Column, Tally, find_sheet, key_of, read_columns
from gpupoold.kube.wire import Meta
from gpupoold.objects.nodes import NodeObject, read_node
from gpupoold.policy.cards import CARDS, MIB, named_card
from gpupoold.settings.documents import Unreadable, parse_documents
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import STDIN, FileError, read_text

MAX_NODES = 10_000
MAX_GPUS = 4096  # of one node
MAX_BYTES = 512 << 20  # kubectl prints some 30 kB for a node

_GROUP = r"([0-9]{1,9})\s*[xX\u00d7*]\s*([0-9]{1,9})"
_COUNTED = re.compile(rf"\s*{_GROUP}(?:[\s,+]++{_GROUP})*[\s,]*")
_YAML = re.compile(r"^(apiVersion|kind|items):", re.MULTILINE)
_KUBECTL = "kubectl get nodes -o json"
_ALIBABA = "sn", "cpu_milli", "memory_mib", "gpu", "model"
_MOST = {"cpu_milli": 10**10, "memory_mib": 10**11, "gpu": MAX_GPUS}


class _Item(NodeObject, kw_only=True):
    metadata: Meta = msgspec.field(default_factory=Meta)
    kind: str = "Node"  # the API server's own list leaves it out


class _Document(_Item):
    """A list of nodes, or one node."""

    items: list[_Item] | None = None


def read_nodes(text: str, like: Node) -> list[Node]:
    """`like` is the pattern for nodes of which only sizes are known. It has one kind of GPU."""
    (resource,) = (name for name in like.allocatable if "/" in name)
    if _COUNTED.fullmatch(text):
        return _counted(text, like, resource)
    path = Path(text)
    try:
        content = read_text(path, MAX_BYTES)
    except FileError as error:
        if path == STDIN or not error.cause.startswith("cannot be read"):
            raise
        cause = f"is not nodes times GPUs, such as 46x8 or 46x8,4x4, and as a file it {error.cause}"
        raise UserError(f"--nodes: {shown(text)} {cause}") from None
    if (is_json := bool(re.match(r"\s*[{\[]", content))) or _YAML.search(content):
        nodes = _listed(path, content, is_json)
    else:
        nodes = _tabled(path, content, like, resource)
    _check(path, nodes, resource)
    return nodes


def _counted(text: str, like: Node, resource: str) -> list[Node]:
    groups = [(int(count), int(gpus)) for count, gpus in re.findall(_GROUP, text)]
    total = sum(count for count, _ in groups)
    if total > MAX_NODES or not all(count and 1 <= gpus <= MAX_GPUS for count, gpus in groups):
        limits = f"1 to {MAX_NODES:,} nodes, with 1 to {MAX_GPUS:,} GPUs each"
        raise UserError(f"--nodes: {shown(text)} must come to {limits}")
    sizes = (gpus for count, gpus in groups for _ in range(count))
    width = len(str(total))
    return [_copy(like, f"node-{n:0{width}}", {resource: gpus}) for n, gpus in enumerate(sizes, 1)]


def _copy(like: Node, name: str, amounts: dict[str, int]) -> Node:
    allocatable = {key: n for key, n in {**like.allocatable, **amounts}.items() if n}
    labels = {**like.labels, names.HOSTNAME: name}
    return attrs.evolve(like, name=name, allocatable=allocatable, labels=labels)


def _listed(path: Path, content: str, is_json: bool) -> list[Node]:
    try:
        if is_json:  # straight to the few fields that are read, since the file can be huge
            documents = [msgspec.json.decode(content, type=_Document)]
        else:
            documents = msgspec.convert(parse_documents(content, lambda _: None), list[_Document])
    except (msgspec.DecodeError, Unreadable, RecursionError) as error:
        raise FileError(path, f"{_one_line(error)}: give the output of {_KUBECTL}") from None
    items = [item for each in documents for item in ([each] if each.items is None else each.items)]
    nodes = []
    for number, item in enumerate(items, 1):
        if item.kind != "Node" or not item.metadata.name:
            what = "has no name" if item.kind == "Node" else f"is a {shown(item.kind)}"
            raise FileError(path, f"item {number} {what}: give the output of {_KUBECTL}")
        try:
            nodes.append(read_node(item))
        except ValueError as error:
            raise FileError(path, f"node {shown(item.metadata.name)}: {error}") from None
    return nodes


def _one_line(error: Exception) -> str:
    return text if (text := str(error)).isprintable() else ascii(text)


def _tabled(path: Path, content: str, like: Node, resource: str) -> list[Node]:
    keys = set(map(key_of, _ALIBABA))
    sheet = find_sheet(path, content, lambda row: len(keys.intersection(map(key_of, row))))
    places = {name: index for name in _ALIBABA if (index := sheet.find(name)) is not None}
    if missing := [name for name in _ALIBABA[:-1] if name not in places]:
        advice = f"give the output of {_KUBECTL}, or a table with {', '.join(_ALIBABA)}"
        raise sheet.lacks(f"is called {shown(missing[0])}", advice)
    left_out = Tally()
    columns = read_columns(sheet, sheet.rows([places["sn"]], left_out), places, MAX_NODES)
    if line := left_out.first_line():
        raise sheet.fault(line, "is a remark or a total, and no node: remove it")
    cpu, memory, gpus = (_amounts(columns[name], most) for name, most in _MOST.items())
    nodes = []
    for row, name in enumerate(columns["sn"].texts):
        if not name:
            raise columns["sn"].fault(name, "is not a node's name")
        model = columns["model"].texts[row] if "model" in columns else ""
        amounts = {"cpu": cpu[row], "memory": memory[row] * MIB, resource: gpus[row]}
        nodes.append(_copy(_with_card(like, resource, model), name, amounts))
    return nodes


def _amounts(column: Column, most: int) -> list[int]:
    # These are whole numbers, so three digits after a point are no decimals.
    grouped = any(re.search(r"\.[0-9]{3}\b", text) for text in column.texts)
    values = read_numbers(column, "comma" if grouped else "point")
    for text in column.texts:
        if not text or values[text] % 1 or values[text] > most:
            raise column.fault(text, f"is not a whole number from 0 to {most:,}")
    return [int(values[text]) for text in column.texts]


def _with_card(like: Node, resource: str, model: str) -> Node:
    """With GPU Feature Discovery's labels for a model such as T4 or V100M32."""
    facts = {"product": model}  # with no label, it would pass for any card that a pool selects
    sized = re.fullmatch(r"(.+[0-9])M([0-9]{1,3})", model)
    if card := named_card(sized[1] if sized else model, CARDS):
        major, _, minor = (card.compute_capability or "").partition(".")
        mebibytes = int(sized[2]) * 1024 if sized else (card.vram or 0) // MIB
        facts = {"product": card.product, "memory": str(mebibytes or "")}
        facts |= {"compute.major": major, "compute.minor": minor}
    labels = {f"{resource}.{key}": value for key, value in facts.items() if value}
    return attrs.evolve(like, labels={**like.labels, **labels})


def _check(path: Path, nodes: Sequence[Node], resource: str) -> None:
    if len(nodes) > MAX_NODES:
        raise FileError(path, f"has more than {MAX_NODES:,} nodes")
    if not any(resource in node.allocatable for node in nodes):
        raise FileError(path, f"has no node with {resource}")
    counts = Counter(node.name for node in nodes)
    for node in nodes:
        if not node.name.isprintable():
            raise FileError(path, f"{shown(node.name)} is not a node's name")
        if counts[node.name] > 1:
            raise FileError(path, f"has two nodes called {shown(node.name)}")
        if node.allocatable.get(resource, 0) > MAX_GPUS:
            raise FileError(path, f"node {shown(node.name)} has more than {MAX_GPUS:,} GPUs")
