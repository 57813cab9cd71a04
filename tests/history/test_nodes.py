import json

import pytest
import yaml

from gpupoold.api.names import HOSTNAME, NVIDIA_GPU
from gpupoold.api.records import Node
from gpupoold.history.nodes import read_nodes
from gpupoold.policy.cards import CARDS, device_of
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import MAX_BYTES

LABELS = {"team": "a"}
LIKE = Node("like", {"cpu": 10**6, "memory": 1 << 50, "pods": 110, NVIDIA_GPU: 1}, LABELS)
TABLE = "sn,cpu_milli,memory_mib,gpu,model\na,64000,1024,2,T4\nb,96000,2048,8,V100M32\nc,1,1,8,G2\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "nodes").write_text(text, encoding=encoding)
        return read_nodes(str(tmp_path / "nodes"), LIKE)

    return read


def node(name="a", gpus="8", **fields):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "creationTimestamp": "2027-01-02T03:04:05Z", "labels": LABELS},
        "status": {
            "allocatable": {"cpu": "63500m", NVIDIA_GPU: gpus},
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    } | fields


def listing(*items):
    return json.dumps({"apiVersion": "v1", "items": items, "kind": "List", "metadata": {}})


@pytest.mark.parametrize("text", ["9x8,2x4", " 9 X 8, 2\u00d74 ", "9x8 2x4", "9*8+2*4"])
def test_counted_nodes_are_copies_with_their_own_names_and_gpus(text):
    nodes = read_nodes(text, LIKE)
    assert [each.allocatable[NVIDIA_GPU] for each in nodes] == [8] * 9 + [4] * 2
    labels = LABELS | {HOSTNAME: "node-01"}
    assert nodes[0] == Node("node-01", LIKE.allocatable | {NVIDIA_GPU: 8}, labels)
    assert len({each.name for each in nodes}) == 11


@pytest.mark.parametrize("text", ["0x8", "4x0", "1x4097", "10000x8,1x8", "999999999x8"])
def test_a_count_has_limits(text):
    with pytest.raises(UserError, match="1 to 10,000 nodes, with 1 to 4,096 GPUs each"):
        read_nodes(text, LIKE)


@pytest.mark.parametrize("text", ["46", "46x", "x" * 5000, "", "a\nb"])
def test_what_is_neither_a_count_nor_a_file_is_told_of_both(text):
    with pytest.raises(UserError, match=r"^--nodes: .* such as 46x8.*file it cannot be read.*$"):
        read_nodes(text, LIKE)


TWO = node(), node("b", "4", spec={"unschedulable": True})
SAVED = {
    "JSON": (listing(*TWO),),
    "PowerShell": (listing(*TWO), "utf-16"),
    "over the limit of other files": (listing(*TWO) + " " * MAX_BYTES,),
    "YAML": (yaml.dump(json.loads(listing(*TWO))),),
    "a document each": (yaml.dump_all(TWO),),
}


@pytest.mark.parametrize("name", SAVED)
def test_kubectls_nodes_are_read_as_the_operator_reads_them(read, name):
    assert read(*SAVED[name]) == [
        Node("a", {"cpu": 63500, NVIDIA_GPU: 8}, LABELS),
        Node("b", {"cpu": 63500, NVIDIA_GPU: 4}, LABELS, cordoned=True),
    ]


@pytest.mark.parametrize(
    "text",
    [TABLE, TABLE.replace(",", ";").replace("000", ".000"), TABLE.replace("64000", "6.400E+04")],
)
def test_alibabas_nodes_have_their_own_sizes_and_cards(read, text):
    nodes = read(text)
    assert nodes[0].allocatable == {"cpu": 64000, "memory": 1 << 30, "pods": 110, NVIDIA_GPU: 2}
    devices = [device_of(each, NVIDIA_GPU, CARDS) for each in nodes]
    assert [(each.product, each.vram) for each in devices] == [
        ("Tesla-T4", 15360 << 20),
        ("Tesla-V100", 32768 << 20),
        ("G2", None),
    ]
    assert [each.labels["team"] + each.labels[HOSTNAME] for each in nodes] == ["aa", "ab", "ac"]


REFUSED = {
    "truncated.*kubectl get nodes -o json": listing(node())[:-9],
    "Expected `object`, got `array`": "[]",
    "recursion": '{"items": [{"other": ' + "[" * 100_000,
    'item 1 is a "Pod"': listing(node(kind="Pod")),
    "item 1 has no name": "{}",
    'node "a": .many. is not a quantity': listing(node(gpus="many")),
    'node "a" has more than 4,096 GPUs': listing(node(gpus="4097")),
    "has no node with nvidia.com/gpu": listing(node(gpus="0")),
    'has two nodes called "a"': listing(node(), node()),
    "is not a node's name": listing(node("\x1b[2J")),
    "has more than 10,000 nodes": listing(*({"metadata": {"name": "a"}},) * 10_001),
    'no column is called "sn".*kubectl get nodes -o json': "NAME   STATUS\na      Ready\n",
    'line 2: column "gpu": "0.5" is not a whole number': TABLE.replace(",2,", ",0.5,"),
    "line 5: is a remark or a total": TABLE + "Total,1,1,18,\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_fault_is_one_line_with_the_file_and_the_cause(read, cause):
    with pytest.raises(UserError, match=f"nodes: .*{cause}") as raised:
        read(REFUSED[cause])
    assert str(raised.value).isprintable()
