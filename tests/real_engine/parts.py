"""Fetches llama.cpp's server and a small real model, once, into the user's cache."""

import json
import os
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that the weights are saved in)
import numpy as np
import rattler
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpupoold" / "engine"


async def fetch_server() -> Path:
    prefix = _CACHE / "llama.cpp"
    installed = prefix / "installed"
    if not installed.exists():
        packages = await rattler.solve(
            ["conda-forge"], ["llama.cpp * cpu*"], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(packages, prefix, show_progress=False)
        installed.touch()
    return prefix / "bin" / "llama-server"


def fetch_model() -> Path:
    target = _CACHE / "smollm2-135m-f32.gguf"
    if not target.exists():
        files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(".partial")
        _convert(Path(snapshot_download(MODEL, allow_patterns=files)), partial)
        partial.rename(target)
    return target


def _convert(source: Path, target: Path) -> None:
    """Writes float32, which is the fastest format on a CPU with no 16-bit arithmetic."""
    config = json.loads((source / "config.json").read_bytes())
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(width // heads["q_proj"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    _add_tokens(writer, json.loads((source / "tokenizer.json").read_bytes()))
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, saved in load_file(source / "model.safetensors").items():
        weights = saved.astype(np.float32)
        if count := heads.get(name.split(".")[-2]):
            weights = _interleaved(weights, count)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokens(writer: gguf.GGUFWriter, tokenizer: dict) -> None:
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    special = {token["id"] for token in tokenizer["added_tokens"]}
    ids = range(len(by_id))
    writer.add_token_list([by_id[number] for number in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if number in special else gguf.TokenType.NORMAL for number in ids]
    )


def _interleaved(weights: np.ndarray, heads: int) -> np.ndarray:
    """The hub's format rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    first, second = np.split(weights.reshape(heads, -1, weights.shape[1]), 2, axis=1)
    return np.stack([first, second], axis=2).reshape(weights.shape)
