"""SmolLM2 dressed as a model that reasons and calls tools, since no such model is as small."""

import json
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
_PARSERS = "--reasoning-parser=qwen3 --enable-auto-tool-choice --tool-call-parser=hermes"


def download(model, file):
    """With vLLM's own client of the hub."""
    install()
    code = f"import huggingface_hub as hub; print(hub.hf_hub_download({model!r}, {file!r}))"
    return Path(subprocess.check_output([VENV / "bin/python", "-c", code], text=True).strip())


def _as_plain_text(value):
    """Qwen3's marks are no special tokens, so they are decoded as any other text."""
    marks = _RENAMED.values()
    if isinstance(value, list):
        return [_as_plain_text(each) for each in value if each not in marks]
    if not isinstance(value, dict):
        return value
    plain = {"special": False} if value.get("content") in marks else {}
    return {key: _as_plain_text(each) for key, each in value.items()} | plain


def thinker(parses=True):
    folder = ROOT / "thinker"
    folder.mkdir(parents=True, exist_ok=True)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        text = download(WEIGHTS, file).read_text()
        for old, new in _RENAMED.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        (folder / file).write_text(json.dumps(_as_plain_text(json.loads(text))))
    flags = [f"--tokenizer={folder}", "--trust-request-chat-template"]
    return VllmPod(args=[*flags, *(_PARSERS.split() if parses else ())])
