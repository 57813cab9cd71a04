"""Times the steps of a model with Llama 3 8B's shape on a GPU, for the constants in engine.py.

It needs PyTorch with CUDA and nothing else: `python benchmarks/batch/calibrate.py`. The weights are
random, and each step is replayed as a CUDA graph, as vLLM does.
"""

import statistics

import torch
from torch.nn import functional

LAYERS, WIDTH, INNER, VOCABULARY = 32, 4096, 14336, 128256
HEADS, KV_HEADS, HEAD = 32, 8, 128
PROMPT = 512  # the tokens of a larger step are prompts of this length


def random(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16) * 0.02


def milliseconds(work):
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    times = []
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def step(layers, head, tokens):
    """All but the attention to what is cached."""
    x, length = random(tokens, WIDTH), min(tokens, PROMPT)

    def work():
        hidden = x
        for qkv, out, up, down in layers:
            mixed = functional.linear(functional.rms_norm(hidden, (WIDTH,)), qkv)
            heads = mixed.view(-1, length, HEADS + 2 * KV_HEADS, HEAD).transpose(1, 2)
            q, k, v = heads.split((HEADS, KV_HEADS, KV_HEADS), 1)
            seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            hidden = hidden + functional.linear(seen.transpose(1, 2).reshape(tokens, WIDTH), out)
            gate, value = functional.linear(functional.rms_norm(hidden, (WIDTH,)), up).chunk(2, 1)
            hidden = hidden + functional.linear(functional.silu(gate) * value, down)
        functional.linear(hidden[:256], head).argmax(1)

    return milliseconds(work)


def attention(requests, context):
    q = random(requests, KV_HEADS, HEADS // KV_HEADS, HEAD)
    caches = [random(2, requests, KV_HEADS, context, HEAD) for _ in range(LAYERS)]
    return milliseconds(lambda: [functional.scaled_dot_product_attention(q, *kv) for kv in caches])


def main():
    shapes = (
        ((HEADS + 2 * KV_HEADS) * HEAD, WIDTH),
        (WIDTH, WIDTH),
        (2 * INNER, WIDTH),
        (WIDTH, INNER),
    )
    layers = [[random(*shape) for shape in shapes] for _ in range(LAYERS)]
    head = random(VOCABULARY, WIDTH)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for tokens in (1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192):
        print(f"a step of {tokens} tokens: {step(layers, head, tokens):.2f} ms")
    for requests, context in ((16, 1024), (64, 1024), (256, 512), (256, 1024)):
        each = attention(requests, context) / requests / context * 1e6
        print(f"attention for {requests} requests of {context} tokens: {each:.1f} ns a token")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
