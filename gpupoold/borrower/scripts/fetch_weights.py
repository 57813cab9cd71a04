"""Downloads what the engine would load from the Hugging Face hub, with the image's own client.

Arguments: MODEL REVISION LOAD_FORMAT (the last two may be empty)

A repository often has its weights in several formats, of which vLLM's loader takes one.
"""

import json
import os
import site
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

MISTRAL, SAFETENSORS = "consolidated*.safetensors", "*.safetensors"
# For each --load-format: the first of these that matches a file is the one to load.
FORMATS = {
    "auto": (MISTRAL, SAFETENSORS, "*.bin", "*.pt"),
    "hf": (SAFETENSORS, "*.bin", "*.pt"),
    "safetensors": (SAFETENSORS,),
    "fastsafetensors": (SAFETENSORS,),
    "instanttensor": (SAFETENSORS,),
    "mistral": (MISTRAL,),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
}
INDEX = "model.safetensors.index.json"
SETTINGS = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py")  # with the tokenizer and code
ELSEWHERE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "VLLM_USE_MODELSCOPE")
OTHER_CACHE = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")  # which no supervisor watches
FILES_AT_ONCE = 4
# By default hf_xet may buffer more than the pod's memory.
BUFFERS = {"SIZE": "512mb", "PERFILE_SIZE": "128mb", "LIMIT": "1gb"}


def weights_among(files: list[str], load_format: str, fetch: Callable[[str], str]) -> list[str]:
    for pattern in FORMATS[load_format or "auto"]:
        if pattern == SAFETENSORS and INDEX in files:
            shards = json.loads(Path(fetch(INDEX)).read_bytes())["weight_map"].values()
            return sorted(set(shards))
        if found := [name for name in files if "/" not in name and fnmatchcase(name, pattern)]:
            return found
    raise ValueError("it has no weights in a format that the engine loads")


def main(model: str, revision: str | None, load_format: str) -> None:
    elsewhere = (
        os.environ.get(name, "").lower() in ("1", "true", "on", "yes") for name in ELSEWHERE
    )
    if any(elsewhere) or any(map(os.environ.get, OTHER_CACHE)) or Path(model).exists():
        return
    for name, size in BUFFERS.items():
        os.environ.setdefault(f"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_{name}", size)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    site.main()
    import huggingface_hub as hub

    def fetch(name: str) -> str:
        return str(hub.hf_hub_download(model, name, revision=revision))

    info = hub.model_info(model, revision=revision)
    files = [each.rfilename for each in info.siblings or ()]
    weights = weights_among(files, load_format, fetch)
    # Any growth on a full disk would have the supervisor remove a model that starts as it is.
    if all(
        isinstance(hub.try_to_load_from_cache(model, w, revision=info.sha), str) for w in weights
    ):
        return
    settings = [name for name in files if "/" not in name and name.endswith(SETTINGS)]
    for names in filter(None, (settings, weights)):
        hub.snapshot_download(
            model, revision=revision, allow_patterns=names, max_workers=FILES_AT_ONCE
        )


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2] or None, sys.argv[3])
    except Exception as error:  # the last line is what reaches the pool's status
        said = " ".join(str(error).split())
        sys.exit(f"cannot fetch {sys.argv[1]}: {type(error).__name__}: {said}")
