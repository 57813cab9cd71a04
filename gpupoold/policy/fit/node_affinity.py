"""The node must match the pods' selector and required node affinity."""

from gpupoold.api.records import Shape
from gpupoold.policy.fit.framework import UNLIMITED, Filter, Gone
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.selectors import matches, matches_any
from gpupoold.policy.state.node_info import NodeInfo


class NodeAffinity(Filter):
    @staticmethod
    def quick_count(info: NodeInfo, shape: Shape, gone: Gone) -> int:
        if not (node := info.node) or not matches(shape.node_selector, node.labels, node.name):
            return 0
        terms = shape.node_affinity
        return 0 if terms and not matches_any(terms, node) else UNLIMITED

    def why(self, info: NodeInfo) -> Cause:
        return Why.NODE_AFFINITY()
