"""Ways to write `args`, and what `vllm serve` makes of each. tests/real_engine asks it too."""

import json

TP, DP, LORA = "--tensor-parallel-size", "--data-parallel-size", "--lora-modules"
FRACTION = "--gpu-memory-utilization"

# Each with the flags that it sets, and their first values.
ACCEPTED = [
    (["--api-k", "a"], {"--api-key": "a"}),
    (["--api_ke=a"], {"--api-key": "a"}),
    (["--served-model", "a", "b"], {"--served-model-name": "a"}),
    (["--device-memory-utilization=0.5"], {FRACTION: "0.5"}),
    (["--device_m", "0.5"], {FRACTION: "0.5"}),
    (["--gpu-mem=0.25", "--device-memory-utilization=0.5"], {FRACTION: "0.5"}),
    (["--por", "9"], {"--port": "9"}),
    (["-tp", "2", "-dp=3"], {TP: "2", DP: "3"}),
    (["-t", "2"], {TP: "2"}),
    (["-tp", "2", "--tensor_parallel=4"], {TP: "4"}),
    (["-dpl", "2"], {"--data-parallel-size-local": "2"}),
    (["-n2", "-r", "1"], {"--nnodes": "2", "--node-rank": "1"}),
    (["--seed", "-1", "--headless"], {"--seed": "-1", "--headless": ""}),
    (["--grpc-port=9"], {"--grpc-port": "9"}),
    (["--model-impl=vllm"], {"--model-impl": "vllm"}),
    (["--tokenizer", "a/b"], {"--tokenizer": "a/b"}),
    (["--chat-template", "- {{ a }} --port"], {"--chat-template": "- {{ a }} --port"}),
    (["--tokens-only", "--no-tokens-only"], {}),
    (["--no-tokens-only", "--tokens-on"], {"--tokens-only": ""}),
    (["--enable-lora", "--disable-lora"], {}),
    (["--enable-lora", "--no-enable-lora"], {}),
    (["-O1"], {"--optimization-level": "1"}),
    (["--hf_overrides.a", "--port"], {"--hf-overrides": '{"a": "--port"}'}),
]
REJECTED = [
    ["--seed", "-1", "--headle"],  # it could be --headless-client-handshake-address
    ["--device", "cuda"],  # older versions have it
    ["--api", "a"],
    ["--enforce-eager", "true"],
    ["--seed=1", "other/model"],
    ["--seed", "1", "2"],
    [f"{LORA}=a=/a", "b=/b"],
    ["--", "--port=9"],
]

ADAPTERS = [
    ([LORA, "a=/a", "b=org/b"], ["a", "b"]),
    ([f"{LORA}=a=/a=1"], ["a"]),
    (["--lora_mod", "a=/a", "", "--seed=1"], ["a"]),
    ([LORA, json.dumps({"name": "a", "path": "/a=1", "base_model_name": "m"}), "b=/b"], ["a", "b"]),
    ([LORA, "a=/a", LORA, "b=/b"], ["b"]),
    ([f"{LORA}.name=a", f"{LORA}.path", "/a", LORA, "b=/b"], ["a"]),
    ([LORA, "a=/a", "-cc.mode=3", "b=/b"], ["a", "b"]),
]
