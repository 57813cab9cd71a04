"""The pods must tolerate the node's taints."""

from gpupoold.api.records import Shape
from gpupoold.policy.fit.framework import UNLIMITED, Filter, Gone
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.selectors import untolerated
from gpupoold.policy.state.node_info import NodeInfo


class TaintToleration(Filter):
    @staticmethod
    def quick_count(info: NodeInfo, shape: Shape, gone: Gone) -> int:
        return 0 if info.node and untolerated(info.node, shape.tolerations) else UNLIMITED

    def why(self, info: NodeInfo) -> Cause:
        taint = info.node and untolerated(info.node, self.pod_set.shape.tolerations)
        return Why.UNTOLERATED_TAINT(taint and taint.key)
