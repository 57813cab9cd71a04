"""SmolLM2 dressed as a model that reasons and calls tools, since no such model is as small."""

import subprocess
from pathlib import Path

from tests.contract.pod import WEIGHTS
from tests.real_engine.vllm_install import VENV, install
from tests.real_engine.vllm_pod import ROOT, VllmPod

# Tokens that it has no use for, and what Qwen3's parser expects in their place.
_RENAMED = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
_FLAGS = (
    "--reasoning-parser=qwen3 --enable-auto-tool-choice --tool-call-parser=hermes "
    "--trust-request-chat-template"
)


def download(model, file):
    """With vLLM's own client of the hub."""
    install()
    code = f"import huggingface_hub as hub; print(hub.hf_hub_download({model!r}, {file!r}))"
    return Path(subprocess.check_output([VENV / "bin/python", "-c", code], text=True).strip())


def thinker():
    folder = ROOT / "thinker"
    folder.mkdir(parents=True, exist_ok=True)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        text = download(WEIGHTS, file).read_text()
        for old, new in _RENAMED.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        (folder / file).write_text(text)
    return VllmPod(args=[*_FLAGS.split(), f"--tokenizer={folder}"])
