"""A template's volumes."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import attrs

from gpupoold.api.resources.pod_template.values import (
    POOL_ONLY,
    FieldRef,
    Image,
    Key,
    MayBeMissing,
    Name,
    OptionalReference,
    Path,
    Quantity,
    Reference,
    RelativePath,
    ResourceFieldRef,
    SourceName,
    Word,
    pod_fields,
)
from gpupoold.api.schema.fields import DNS_NAME, Field, Rule, Strict, one_of

_Mode = Annotated[int | None, "Permission bits, such as 0440.", Field(minimum=0, maximum=0o777)]
_File = Annotated[
    RelativePath,
    "The file, within the volume.",
    Field(pattern=r"\.?[^.].*", expects="a file's name that does not begin with .."),
]
_ReadOnly = Annotated[bool | None, "Default: false."]
PullPolicy = Annotated[Literal["Always", "IfNotPresent", "Never"] | None, "When to pull the image."]


@attrs.frozen
class KeyToPath(Strict):
    key: Key
    path: _File
    mode: _Mode = None


_Items = Annotated[
    tuple[KeyToPath, ...] | None, "The keys to write. Default: all.", Field(max_size=64)
]


@attrs.frozen
class Keys(OptionalReference):
    items: _Items = None


@attrs.frozen
class ConfigMap(Keys):
    default_mode: _Mode = None


@attrs.frozen
class Secret(Strict):
    secret_name: SourceName
    optional: MayBeMissing = None
    items: _Items = None
    default_mode: _Mode = None


@attrs.frozen
class PodFile(Strict):
    path: _File
    field_ref: Annotated[
        FieldRef | None,
        "A field of the pod.",
        pod_fields("metadata.labels", "metadata.annotations"),
    ] = None
    resource_field_ref: Annotated[ResourceFieldRef | None, "A request or a limit."] = None
    mode: _Mode = None

    RULES: ClassVar = (
        one_of("fieldRef", "resourceFieldRef"),
        Rule(
            "is required in a volume",
            lambda self: (
                "resourceFieldRef" not in self
                or bool(self["resourceFieldRef"].get("containerName"))
            ),
            field="resourceFieldRef.containerName",
        ),
    )


@attrs.frozen
class PodFiles(Strict):
    items: Annotated[tuple[PodFile, ...], "The files.", Field(min_size=1, max_size=64)]


@attrs.frozen
class DownwardAPI(PodFiles):
    default_mode: _Mode = None


@attrs.frozen
class Token(Strict):
    path: _File
    audience: Annotated[Word | None, "Whom it is for. Default: the API server."] = None
    expiration_seconds: Annotated[
        int | None, "How long it is valid. Default: 3600.", Field(minimum=600, maximum=2**32)
    ] = None


@attrs.frozen
class Projection(Strict):
    config_map: Annotated[Keys | None, "A ConfigMap's keys."] = None
    secret: Annotated[Keys | None, "A Secret's keys."] = None
    downward_api: Annotated[PodFiles | None, "Facts about the pod."] = None

    REFUSED: ClassVar = {"serviceAccountToken": ("object", POOL_ONLY)}
    RULES: ClassVar = (Rule("must have only one kind of source", lambda self: len(self) <= 1),)


@attrs.frozen
class PoolProjection(Projection):
    service_account_token: Annotated[Token | None, "A token of the service account."] = None


def _paths_differ(sources: Any) -> bool:
    kinds = (kind for source in sources for kind in source.values() if kind)
    paths = [item["path"] for kind in kinds for item in kind.get("items") or ()]
    return len(paths) == len(set(paths))


_SOURCES = (
    "What is written into it.",
    Field(min_size=1, max_size=16, rules=(Rule("must not write a path twice", _paths_differ),)),
)


@attrs.frozen
class Projected(Strict):
    sources: Annotated[tuple[Projection, ...], *_SOURCES]
    default_mode: _Mode = None


@attrs.frozen
class PoolProjected(Projected):
    sources: Annotated[tuple[PoolProjection, ...], *_SOURCES]
    default_mode: _Mode = None


@attrs.frozen
class EmptyDir(Strict):
    medium: Annotated[Literal["", "Memory"] | None, "Default: the node's disk."] = None
    size_limit: Annotated[Quantity | None, "The most that it may hold."] = None


@attrs.frozen
class Claim(Strict):
    claim_name: SourceName
    read_only: _ReadOnly = None


@attrs.frozen
class Csi(Strict):
    driver: Annotated[
        str,
        "The driver's name.",
        Field(pattern=DNS_NAME, expects="a name such as s3.csi.aws.com", max_size=63),
    ]
    read_only: _ReadOnly = None
    fs_type: Annotated[Word | None, "The file system."] = None
    volume_attributes: Annotated[
        Mapping[str, str] | None, "The driver's settings.", Field(max_size=64)
    ] = None
    node_publish_secret_ref: Annotated[Reference | None, "A Secret for the driver."] = None


@attrs.frozen
class Nfs(Strict):
    server: Annotated[Word, "Its name or address."]
    path: Annotated[Path, "The export."]
    read_only: _ReadOnly = None


@attrs.frozen
class ImageVolume(Strict):
    reference: Annotated[Image, "The image or artifact."]
    pull_policy: PullPolicy = None


@attrs.frozen
class HostPath(Strict):
    path: Annotated[Path, "The path on the node."]
    type: Annotated[
        Literal[
            "",
            "Directory",
            "DirectoryOrCreate",
            "File",
            "FileOrCreate",
            "Socket",
            "CharDevice",
            "BlockDevice",
        ]
        | None,
        "What must be there. Default: not checked.",
    ] = None


_KINDS = (
    *("configMap", "secret", "downwardAPI", "projected", "emptyDir"),
    *("persistentVolumeClaim", "csi", "nfs", "image"),
)
VOLUME_KINDS = (*_KINDS, "hostPath")
_PROJECTED = "Several sources in one directory."


@attrs.frozen
class Volume(Strict):
    name: Annotated[Name, "What mounts call it."]
    config_map: Annotated[ConfigMap | None, "A ConfigMap's keys."] = None
    secret: Annotated[Secret | None, "A Secret's keys."] = None
    downward_api: Annotated[DownwardAPI | None, "Facts about the pod."] = None
    projected: Annotated[Projected | None, _PROJECTED] = None
    empty_dir: Annotated[EmptyDir | None, "Scratch space that ends with the pod."] = None
    persistent_volume_claim: Annotated[Claim | None, "A claim that all replicas share."] = None
    csi: Annotated[Csi | None, "An inline volume of a CSI driver."] = None
    nfs: Annotated[Nfs | None, "An NFS export."] = None
    image: Annotated[ImageVolume | None, "The files of an OCI image."] = None

    REFUSED: ClassVar = {"hostPath": ("object", POOL_ONLY)}
    RULES: ClassVar = (one_of(*_KINDS),)


@attrs.frozen
class PoolVolume(Volume):
    projected: Annotated[PoolProjected | None, _PROJECTED] = None
    host_path: Annotated[HostPath | None, "A path on the node."] = None

    RULES: ClassVar = (one_of(*VOLUME_KINDS),)
