import json
from datetime import UTC, datetime

import attrs
import msgspec
import pytest

from gpupoold.api import names
from gpupoold.api.start import Fetch
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.borrower.record import as_borrower
from gpupoold.borrower.scripts.fetch_weights import INDEX, weights_among
from gpupoold.borrower.warmth import download_of
from gpupoold.objects.pods import Pod, read_borrower
from tests.support.prefetch import prefetch_start
from tests.support.workloads import pool_record, resolved

NOW = 1_800_000_000
CUSTOM = {"engine": "custom", "image": "server", "customEngine": {"command": ["serve"]}}
ENGINE = {
    "name": "engine",
    "resources": {"limits": {"rdma/hca": 1, "cpu": 16}},
    "startupProbe": {"periodSeconds": 10},
}
SIDECAR = {
    "name": "proxy",
    "image": "proxy",
    "restartPolicy": "Always",
    "resources": {"requests": {"cpu": "250m"}},
}
TEMPLATE = {
    "spec": {
        "imagePullSecrets": [{"name": "registry"}],
        "containers": [ENGINE],
        "initContainers": [SIDECAR],
    }
}


def start_of(fetch, **workload):
    workload = resolved(gpus=2, **workload)
    pool = pool_record(cache={"enabled": True, "capacity": "1Gi"}, hfTokenSecretRef={"name": "hf"})
    return prefetch_start(workload, pool, fetch, NOW + 600.0)


@pytest.mark.parametrize(
    ("fetch", "spec"),
    [
        (Fetch.WEIGHTS, {}),
        (Fetch.WEIGHTS, {"engine": "sglang"}),
        (Fetch.IMAGE, {"servedNames": ["a", "b"]}),
        (Fetch.IMAGE, CUSTOM),
    ],
)
def test_the_pod_reads_back_as_planned_and_as_no_replica(fetch, spec):
    start = start_of(fetch, **spec)
    manifest = borrower_manifest(start, NOW)
    pod = msgspec.json.decode(json.dumps(manifest), type=Pod)
    pod.spec.priority = start.priority_class.value
    pod.metadata.creation_timestamp = datetime.fromtimestamp(NOW, UTC)
    seen = read_borrower(pod, "lilac-system")
    unpinned = attrs.evolve(seen.shape, node_affinity=())
    assert attrs.evolve(seen, shape=unpinned) == as_borrower(start, NOW)
    assert (seen.prefetches, seen.model, seen.gpus, seen.grace) == ("chat", "", 0, 0)
    assert manifest["metadata"]["labels"][names.WORKLOAD_LABEL] == ""
    (engine,) = manifest["spec"]["containers"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in engine["env"]
    assert manifest["spec"]["activeDeadlineSeconds"] == 600


def test_it_downloads_under_the_replicas_supervisor_with_the_replicas_variables():
    mirror = {"name": "HF_ENDPOINT", "value": "https://mirror.example"}
    fetcher, replica = (
        borrower_manifest(start_of(fetch, env=[mirror], args=["--revision=$(X)"]), NOW)["spec"]
        for fetch in (Fetch.WEIGHTS, None)
    )
    (ours,), (theirs,) = fetcher["containers"], replica["containers"]
    assert ours["command"][:8] == theirs["command"][:8]
    assert ours["command"][-3:] == ["org/chat", "$$(X)", "auto"]
    assert ours["image"] == theirs["image"]
    compile_caches = [each for each in theirs["env"] if "/compiled/" in each.get("value", "")]
    assert compile_caches
    assert [each for each in theirs["env"] if each not in ours["env"]] == compile_caches


def test_it_has_the_templates_secrets_and_sidecars_and_none_of_its_devices_or_probes():
    start = start_of(Fetch.WEIGHTS, podTemplate=TEMPLATE)
    manifest = borrower_manifest(start, NOW)
    spec, pod = manifest["spec"], msgspec.json.decode(json.dumps(manifest), type=Pod)
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert "startupProbe" not in spec["containers"][0]
    requests = {"pods": 1, "cpu": 1250, "memory": (4 << 30) + (256 << 20)}
    assert (
        read_borrower(pod, "lilac-system").shape.requests == start.size.shape.requests == requests
    )


def test_one_that_only_pulls_runs_nothing_else():
    spec = borrower_manifest(start_of(Fetch.IMAGE, podTemplate=TEMPLATE), NOW)["spec"]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["containers"][0]["command"] == ["true"]
    assert spec.keys().isdisjoint({"initContainers", "volumes"})


@pytest.mark.parametrize(
    "spec",
    [
        {"model": "/models/chat"},
        {"model": "s3://bucket/chat"},
        {"model": "org/chat-GGUF:Q4_K_M"},
        {"args": ["--load-format=dummy"]},
        {"args": ["--download-dir", "/tmp/models"]},
        CUSTOM,
    ],
)
def test_only_what_the_engine_is_known_to_take_from_the_hub_is_fetched(spec):
    workload = resolved()
    changed = attrs.evolve(workload, model=spec["model"]) if "model" in spec else resolved(**spec)
    assert download_of(workload) and not download_of(changed)


@pytest.mark.parametrize(
    ("files", "load_format", "expected"),
    [
        ("model.safetensors pytorch_model.bin onnx/model.safetensors", "", "model.safetensors"),
        ("pytorch_model.bin original/consolidated.pt", "auto", "pytorch_model.bin"),
        (
            f"{INDEX} 1.safetensors 2.safetensors unused.safetensors",
            "",
            "1.safetensors 2.safetensors",
        ),
        (f"{INDEX} 1.safetensors consolidated.safetensors", "", "consolidated.safetensors"),
        (f"{INDEX} 1.safetensors consolidated.safetensors", "hf", "1.safetensors 2.safetensors"),
        ("model.safetensors model.pt", "pt", "model.pt"),
    ],
)
def test_one_format_is_fetched(tmp_path, files, load_format, expected):
    shards = {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}))
    assert weights_among(files.split(), load_format, tmp_path.joinpath) == expected.split()
