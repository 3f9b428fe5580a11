"""A serving loop for one attention layer, with token buckets, an in-place paged KV cache and one compiled step."""

from pathlib import Path

import torch
import torch.nn.functional as F
import torch_xla

import pallas_aot

# These sizes match the signatures in kernels.yaml.
TOKEN_BUCKETS = (16, 32, 64)
MAX_SEQUENCE_COUNT = 4
PAGES_PER_SEQUENCE = 8
PAGE_SIZE = 16
QUERY_SHAPE = (8, 128)  # The heads and the head size of one token.
KV_SHAPE = (4, 128)  # The KV shape of one token: two key heads interleaved with two value heads.
SCALE = 0.125

PAGE_COUNT = MAX_SEQUENCE_COUNT * PAGES_PER_SEQUENCE
PADDING_SLOT = PAGE_COUNT * PAGE_SIZE  # Padding tokens write to one extra page, which nothing reads.
# The number of new tokens of each sequence at each step. New prompts join while the other sequences decode.
TOKEN_COUNTS_BY_STEP = [[30, 20], [1, 1, 25], [1, 1, 1, 9], [1, 1, 1, 1]]
TOLERANCE = 2e-2  # The kernel computes in bf16, and the reference in f32.

kernels = pallas_aot.load(Path(__file__).parent / "payloads").preload()
write_cache = kernels["write"].in_place({"cache": 0})  # Output 0 replaces `cache`, so XLA can reuse its memory.
attention = kernels["attention"]


@torch.compile(backend="openxla", fullgraph=True)
def run_step(
    cache: torch.Tensor,
    q: torch.Tensor,
    kv: torch.Tensor,
    slots: torch.Tensor,
    kv_lengths: torch.Tensor,
    page_table: torch.Tensor,
    query_offsets: torch.Tensor,
    sequence_count: torch.Tensor,
) -> torch.Tensor:
    """Write the keys and values of the new tokens to `cache`, and return the attention output of those tokens."""
    write_cache(cache, kv, slots)
    return attention(q, cache, kv_lengths, page_table, query_offsets, sequence_count, sm_scale=SCALE)


def to_device_int32(values: list[int] | torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32).to("xla")


def compute_reference_attention(q: torch.Tensor, kv_history: torch.Tensor) -> torch.Tensor:
    """Compute causal attention in plain torch for the last `len(q)` tokens of one sequence."""
    k = kv_history[:, 0::2].transpose(0, 1).float()
    v = kv_history[:, 1::2].transpose(0, 1).float()
    mask = torch.ones(len(q), len(kv_history), dtype=torch.bool).tril(len(kv_history) - len(q))
    output = F.scaled_dot_product_attention(q.transpose(0, 1).float(), k, v, mask, scale=SCALE, enable_gqa=True)
    return output.transpose(0, 1)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    cache = torch.zeros(PAGE_COUNT + 1, PAGE_SIZE, *KV_SHAPE, dtype=torch.bfloat16).to("xla")
    page_table = to_device_int32(torch.arange(PAGE_COUNT).reshape(MAX_SEQUENCE_COUNT, PAGES_PER_SEQUENCE))
    kv_histories = [torch.empty(0, *KV_SHAPE)] * MAX_SEQUENCE_COUNT  # A copy of the cache, for the reference.
    for token_counts in TOKEN_COUNTS_BY_STEP:
        # Pad the tokens of this step to the smallest bucket that was built.
        token_count = sum(token_counts)
        bucket = next(size for size in TOKEN_BUCKETS if size >= token_count)
        q = torch.randn(bucket, *QUERY_SHAPE).bfloat16()
        kv = torch.randn(bucket, *KV_SHAPE).bfloat16()

        # Give each new token the next free slot in the pages of its sequence.
        slots = []
        for sequence, new_kv in enumerate(kv[:token_count].split(token_counts)):
            first_slot = sequence * PAGES_PER_SEQUENCE * PAGE_SIZE + len(kv_histories[sequence])
            slots += range(first_slot, first_slot + len(new_kv))
            kv_histories[sequence] = torch.cat([kv_histories[sequence], new_kv])
        slots += [PADDING_SLOT] * (bucket - token_count)

        token_inputs = q.to("xla"), kv.to("xla"), to_device_int32(slots)
        for tensor in token_inputs:
            # With a dynamic token dimension, one Dynamo graph serves every padded token count.
            torch._dynamo.mark_dynamic(tensor, 0)
        kv_lengths = to_device_int32([len(history) for history in kv_histories])
        idle_counts = [0] * (MAX_SEQUENCE_COUNT - len(token_counts))
        query_offsets = to_device_int32(torch.tensor([0, *token_counts, *idle_counts]).cumsum(0))
        sequence_count = to_device_int32([len(token_counts)])
        output = run_step(cache, *token_inputs, kv_lengths, page_table, query_offsets, sequence_count)
        torch_xla.sync()

        queries = q[:token_count].split(token_counts)
        expected = torch.cat(list(map(compute_reference_attention, queries, kv_histories)))
        error = (output.cpu()[:token_count] - expected).abs().max() / expected.abs().max()
        print(f"{token_count:2} tokens in a bucket of {bucket}: relative error {error:.1e}")
        assert error < TOLERANCE


if __name__ == "__main__":
    main()
