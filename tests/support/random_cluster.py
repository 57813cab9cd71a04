"""A seeded random cluster, and pods with every kind of constraint that gpupoold checks."""

import random

from gpupoold.api.names import HOSTNAME
from tests.support import namespace, node, tenant
from tests.support import storage as s
from tests.support.storage import ZONE

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
NAMESPACES = {"fit-a": {"tier": "gold"}, "fit-b": {"tier": "free"}, "fit-c": {}}
ZONES, APPS = ("z1", "z2", "z3"), ("web", "db", "train")
TAINT = {"key": "team", "value": "x", "effect": "NoSchedule"}


class RandomCluster(random.Random):
    def __init__(self, seed, pods):
        super().__init__(seed)
        self.nodes = [f"n{index}" for index in range(self.randint(5, 9))]
        self.namespaces = [namespace(name) for name in NAMESPACES]
        for each in self.namespaces:
            each["metadata"]["labels"] = NAMESPACES[each["metadata"]["name"]]
        self.objects = [
            *map(self._node, self.nodes),
            s.storage_class("local"),
            s.storage_class("at-once", late=False, provisioner="example.com"),
            s.storage_class("anywhere", provisioner="example.com"),
            s.storage_class("zonal", provisioner="example.com", zones=self.sample(ZONES, 1)),
            *(self._available(f"free-{index}") for index in range(14)),
            *(self._running(f"running-{index}") for index in range(25)),
        ]
        self.pods = [self._waiting(f"pod-{index}") for index in range(pods)]

    def _chance(self, of):
        return self.random() < of

    def _node(self, name):
        labels = {ZONE: self.choice(ZONES)} if self._chance(0.85) else {}
        labels |= {"rack": self.choice("ab")} if self._chance(0.8) else {}
        return node(name, 64, labels=labels, taints=[TAINT] * self._chance(0.15))

    def _place(self):
        zones, host = self.sample(ZONES, self.randint(1, 2)), self.choice(self.nodes)
        return self.choice([(ZONE, *zones), (HOSTNAME, host), (HOSTNAME, host)])

    def _available(self, name):
        return s.volume(
            name,
            self._place() if self._chance(0.95) else None,
            self.choice(["local"] * 3 + ["zonal"]),
            self.choice(["4Gi", "10Gi", "20Gi"]),
            modes=["ReadWriteOnce", *["ReadOnlyMany"] * self._chance(0.5)],
            labels={"disk": self.choice(["ssd", "hdd"])},
            volumeMode="Block" if self._chance(0.1) else "Filesystem",
        )

    def _pod(self, name, gpus, **spec):
        labels = {"app": self.choice(APPS), "hash": self.choice("12")}
        where = self.choice(["fit-a", *NAMESPACES])
        return tenant(name, gpus, namespace=where, labels=labels, preempts=False, **spec)

    def _running(self, name):
        apart = {"podAntiAffinity": {REQUIRED: [self._term(True)]}} if self._chance(0.08) else None
        return self._pod(
            name, self.choice([0, 1, 2]), nodeName=self.choice(self.nodes), affinity=apart
        )

    def _waiting(self, name):
        pod = self._pod(name, self.choice([1] * 5 + [60]))
        spec, where = pod["spec"], pod["metadata"]["namespace"]
        if self._chance(0.4):
            spec["tolerations"].append(TAINT)
        if self._chance(0.2):
            spec["nodeSelector"] = {"rack": self.choice("ab")}
        if self._chance(0.3):
            kind = self.choice(["podAffinity", "podAntiAffinity"])
            spec["affinity"] = {kind: {REQUIRED: [self._term(kind == "podAffinity")]}}
        if self._chance(0.5):
            keys = self.sample([ZONE, HOSTNAME, "rack"], self.choice([1, 1, 2]))
            spec["topologySpreadConstraints"] = [self._spread(key) for key in keys]
        claims = [f"{name}-{index}" for index in range(self.choice([0, 0, 0, 1, 1, 2]))]
        for each in claims:
            self.objects += self._claim(each, where)
        spec |= s.mounting(*claims)
        return pod

    def _selector(self):
        others = {"key": "app", "operator": "NotIn", "values": [self.choice(APPS)]}
        one = {"matchLabels": {"app": self.choice(APPS)}}
        return self.choice([one] * 4 + [{"matchExpressions": [others]}] * 2 + [{}])

    def _term(self, may_exclude):
        """Releases disagree on a waiting pod's anti-affinity that only excludes namespaces."""
        tiered = {"key": "tier", "operator": "DoesNotExist" if may_exclude else "Exists"}
        selectors = {}, {"matchLabels": {"tier": "gold"}}, {"matchExpressions": [tiered]}
        term = {"topologyKey": self.choice([ZONE, HOSTNAME]), "labelSelector": self._selector()}
        term |= {"namespaceSelector": self.choice(selectors)} if self._chance(0.7) else {}
        return term | ({"namespaces": ["fit-b"]} if self._chance(0.2) else {})

    def _spread(self, key):
        rule = {
            "topologyKey": key,
            "maxSkew": self.choice([1, 1, 2]),
            "labelSelector": self._selector(),
        }
        if self._chance(0.1):
            return rule | {"whenUnsatisfiable": "ScheduleAnyway"}
        extras = {
            "minDomains": self.randint(2, 4),
            "nodeAffinityPolicy": "Ignore",
            "nodeTaintsPolicy": "Honor",
            "matchLabelKeys": ["hash"],
        }
        chosen = {field: value for field, value in extras.items() if self._chance(0.3)}
        return rule | chosen | {"whenUnsatisfiable": "DoNotSchedule"}

    def _claim(self, name, where):
        kinds = ["bound"] * 4 + ["labelled"] * 2 + ["local"] * 6 + ["zonal"] * 2
        match self.choice([*kinds, "anywhere", "at-once", "selected", "missing"]):
            case "missing":
                return []
            case "bound":
                return s.bound_pair(name, self._place(), where)
            case "labelled":
                key = self.choice([ZONE, "failure-domain.beta.kubernetes.io/zone"])
                zones = "__".join(self.sample(ZONES, self.randint(1, 2)))
                return s.bound_pair(name, None, where, labels={key: zones})
            case "selected":
                notes = {"volume.kubernetes.io/selected-node": self.choice(self.nodes)}
                return [s.claim(name, "anywhere", notes=notes, namespace=where)]
            case storage_class:
                ssd = {"selector": {"matchLabels": {"disk": "ssd"}}} if self._chance(0.2) else {}
                modes = ["ReadOnlyMany" if self._chance(0.2) else "ReadWriteOnce"]
                size = self.choice(["1Gi", "5Gi", "15Gi"])
                return [s.claim(name, storage_class, size, modes=modes, namespace=where, **ssd)]
