"""Small histories and scenarios for the simulator."""

import json
import random

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Node
from gpupoold.history.records import History, Job, NodeSpan
from gpupoold.policy.settings import OperatorSettings
from gpupoold.sandbox import objects
from gpupoold.simulator.cluster import Delays
from gpupoold.simulator.replay import replay
from gpupoold.simulator.scenario import read_scenarios
from tests.support.world import MONDAY_NOON

HOUR, DAY = 3600, 86400
MONDAY = MONDAY_NOON - 12 * HOUR
DELAYS = Delays(start=360, drain=18)


def machine(name, gpus=8, **fields):
    return Node(name, {"cpu": 128_000, "memory": 2 << 40, "pods": 110, NVIDIA_GPU: gpus}, **fields)


def history(hours, nodes, *jobs):
    """A job is its first hour, its hours, its GPUs and perhaps its node. A node may be a span."""
    jobs = [Job(MONDAY + start * HOUR, length * HOUR, *rest) for start, length, *rest in jobs]
    spans = [each if isinstance(each, NodeSpan) else NodeSpan(each) for each in nodes]
    return History("a test", MONDAY, MONDAY + hours * HOUR, sorted(jobs), spans)


def random_history(seed, hours=30, jobs=60):
    pick = random.Random(seed)
    nodes = [machine(f"n{index}", pick.choice([2, 4, 8])) for index in range(4)]
    sizes = 1, 1, 1, 2, 4, 12
    drawn = [(pick.uniform(0, hours), pick.expovariate(1), pick.choice(sizes)) for _ in range(jobs)]
    return history(hours, nodes, *drawn)


def pool(name="pool", **spec):
    selector = {"kubernetes.io/os": None, **spec.get("nodeSelector", {})}
    return objects.pool(name, **spec | {"nodeSelector": selector})


def written(folder, name, *manifests):
    (path := folder / name).write_text("\n---\n".join(map(json.dumps, manifests)))
    return path


def scenario(folder, *workloads, **spec):
    [only] = read_scenarios([written(folder, "pool.yaml", pool(**spec), *workloads)], DELAYS.start)
    return only


def run(folder, history, *workloads, **spec):
    """With one pool, which has no cooldown unless it is given one."""
    return replay(history, scenario(folder, *workloads, **spec), OperatorSettings(), DELAYS)
