"""Small clusters as ledgers, for the tests of fit and victims."""

import attrs

from gpupoold.api.names import HOSTNAME, QoS
from gpupoold.api.records import Borrower, Node, PodTerm, Requirement, Shape, Tenant
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.node_info import NodeInfo
from tests.support.scheduler_objects import GPU


def node(name, gpus=8, cpu=64, labels=(), pods=110, **more):
    allocatable = {GPU: gpus, "cpu": cpu, "pods": pods}
    return Node(name, allocatable, {HOSTNAME: name, **dict(labels)}, **more)


def shape(gpus=0, cpu=1, app="", other=(), **more):
    requests = {GPU: gpus, "cpu": cpu, "pods": 1, **dict(other)}
    more = {"namespace": "team", "labels": {"app": app} if app else {}, **more}
    return Shape({name: amount for name, amount in requests.items() if amount}, **more)


def tenant(name, on, gpus=0, *, terminating=False, **more):
    return Tenant(name, name, shape(gpus, **more), on, terminating)


def borrower(name, on, gpus=1, *, cpu=1, qos=QoS.MEDIUM, created=0, **more):
    fields = dict.fromkeys(("pool", "pool_uid", "workload", "model", "revision"), "x")
    fields |= {"bound": True, "grace": 30, "resource": GPU, "priority": qos.priority, **more}
    return Borrower(name, name, node=on, shape=shape(gpus, cpu, "llm"), created=created, **fields)


def term(app, key=HOSTNAME):
    return PodTerm((Requirement("app", "In", (app,)),), key, None)


def demand(*pod_sets):
    pod_sets = (each if isinstance(each, PodSet) else PodSet(each) for each in pod_sets)
    return Demand("job", "job", "job", tuple(pod_sets))


def admits(node, shape):
    """Whether the node's labels and taints let the pod on."""
    return could_use(NodeInfo(node.name, node), attrs.evolve(shape, requests={}))


def ledger_of(*records):
    ledger = Ledger()
    for record in records:
        match record:
            case Node():
                ledger.node_changed(None, record)
            case Tenant():
                ledger.tenant_changed(None, record, 0)
            case Borrower():
                ledger.put_borrower(record)
    return ledger
