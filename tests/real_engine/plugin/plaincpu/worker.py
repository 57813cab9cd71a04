"""vLLM's CPU worker, with its C++ kernels in PyTorch. Dense models, no drafts, no windows."""

from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401, I001 (must be first)

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

torch.ops._C.init_cpu_memory_env = lambda nodes: None
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None


def kernel(function):
    setattr(_cpu_ops, function.__name__, function)
    return function


def spans(requests, starts):
    starts = starts.tolist()
    return zip(requests.tolist(), starts, starts[1:], strict=False)


@kernel
def gather_block_table_cpu(table, out, requests, *_):
    out[: len(requests)] = table[requests]


@kernel
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, _, pad):
    slots.fill_(pad)
    for r, a, b in spans(requests, starts):
        slots[a:b] = table[r, positions[a:b] // size] * size + positions[a:b] % size


def map_encoder_slots(starts, positions, table, slots, size):
    compute_slot_mapping_cpu(
        table, slots, torch.arange(len(starts) - 1), starts, positions, size, 0, -1
    )


torch.ops._C.compute_slot_mapping_kernel_impl = map_encoder_slots


@kernel
def prepare_prefill_inputs_cpu(ids, _, requests, starts, tokens, prefill, computed):
    for r, a, b in spans(requests, starts):
        if computed[r] < prefill[r]:
            ids[a:b] = tokens[r, computed[r] : computed[r] + b - a]


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for i, (r, a, b) in enumerate(spans(requests, starts)):
        lengths[i] = computed[r] + b - a
        positions[a:b] = torch.arange(b - a) + computed[r]


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prefill, *_):
    for i, (r, _a, b) in enumerate(spans(requests, starts)):
        if lengths[i] > prefill[r]:
            ids[b - 1] = int(last[r])
    return starts[1 : len(requests) + 1].long() - 1


@kernel
def post_update_cpu(
    requests, computed, last, bins, sampled, count, rejected, starts, tokens, total
):
    for i, r in enumerate(requests.tolist()):
        if r >= 0:
            for token in sampled[i, : count[i]].tolist():
                last[r] = tokens[r, total[r]] = token
                total[r] += 1
                if bins is not None:
                    bins[r, token] += 1
            computed[r] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


@kernel
def get_prompt_logprobs_token_ids_cpu(_, starts, requests, computed, tokens):
    rows = [tokens[r, computed[r] + 1 :][: b - a] for r, a, b in spans(requests, starts)]
    return torch.cat(rows).long()


@kernel
def apply_logit_bias_cpu(
    logits,
    requests,
    positions,
    n_allowed,
    allowed,
    n_biased,
    biased,
    bias,
    least,
    n_stops,
    _,
    stops,
    __,
):
    for i, r in enumerate(requests.tolist()):
        if n_allowed[r]:
            barred = torch.ones_like(logits[i], dtype=torch.bool)
            barred[allowed[r, : n_allowed[r]]] = False
            logits[i, barred] = -torch.inf
        logits[i, biased[r, : n_biased[r]]] += bias[r, : n_biased[r]]
        if positions[i] + 1 < least[r]:
            logits[i, stops[r, : n_stops[r]]] = -torch.inf


@kernel
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, scale, *_):
    chosen = logits.argmax(-1)
    for i, r in enumerate(requests.tolist()):
        if temperatures[r] > 0:
            source = torch.Generator().manual_seed(
                (int(seeds[r]) * 1000003 + int(positions[i])) % 2**63
            )
            odds = (logits[i].float() / (temperatures[r] if scale else 1)).softmax(-1)
            chosen[i] = torch.multinomial(odds, 1, generator=source)
    return chosen


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    size, slots = keys.shape[2], slots[: len(key)]
    keys[slots // size, :, slots % size] = key
    values[slots // size, :, slots % size] = value


@kernel
def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    block_table,
    **_,
):
    for i, (n, a, b) in enumerate(spans(seq_lens, query_start_loc)):
        blocks = block_table[i, : -(-n // key_cache.shape[2])]
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2) for cache in (key_cache, value_cache))
        k, v = k[None, :, :n].float(), v[None, :, :n].float()
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a) if causal else n)
        q = query[a:b].transpose(0, 1)[None].float()
        seen = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=True
        )
        output[a:b] = seen[0].transpose(0, 1)
