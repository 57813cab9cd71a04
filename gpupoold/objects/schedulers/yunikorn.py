"""Reads YuniKorn's annotations."""

import msgspec

from gpupoold.api.records import schedulers as keys
from gpupoold.kube.wire import Wire
from gpupoold.objects.schedulers.wire import Count, Integration, short


class _TaskGroup(Wire):
    min_member: Count


def _gang_size(text: str) -> str:
    return str(sum(each.min_member for each in msgspec.json.decode(text, type=list[_TaskGroup])))


YUNIKORN = Integration(
    [keys.YUNIKORN_APP, *keys.YUNIKORN_PLACEHOLDER],
    {keys.YUNIKORN_TASK_GROUP: short, keys.YUNIKORN_TASK_GROUPS: _gang_size},
)
