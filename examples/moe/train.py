"""Train a transformer with flash attention and a mixture of experts, and compare the losses with plain torch."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_xla
from torch import nn

import pallas_aot

Function = Callable[..., torch.Tensor]
BATCH_SIZE = 2
SEQUENCE_LENGTH = 128
HIDDEN_SIZE = 128
HEAD_COUNT = 2
EXPERT_COUNT = 4
VOCABULARY_SIZE = 64
STEP_COUNT = 20


class TransformerBlock(nn.Module):
    """A pre-norm block with attention and top-1 expert routing. `attention` and `gmm` are kernels or references."""

    def __init__(self, attention: Function, gmm: Function) -> None:
        super().__init__()
        self.attention = attention
        self.gmm = gmm
        self.attention_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.expert_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.qkv_projection = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        self.output_projection = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.router = nn.Linear(HIDDEN_SIZE, EXPERT_COUNT)
        self.up_weights = nn.Parameter(torch.randn(EXPERT_COUNT, HIDDEN_SIZE, 2 * HIDDEN_SIZE) / HIDDEN_SIZE**0.5)
        self.down_weights = nn.Parameter(torch.randn(EXPERT_COUNT, 2 * HIDDEN_SIZE, HIDDEN_SIZE) / HIDDEN_SIZE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv_projection(self.attention_norm(x)).reshape(BATCH_SIZE, SEQUENCE_LENGTH, 3, HEAD_COUNT, -1)
        # q, k and v each have the shape [batch, heads, length, head size].
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        attention_output = self.attention(q, k, v, causal=True, sm_scale=0.125)
        x = x + self.output_projection(attention_output.transpose(1, 2).flatten(2))
        return x + self.apply_experts(self.expert_norm(x).flatten(0, 1)).reshape(x.shape)

    def apply_experts(self, tokens: torch.Tensor) -> torch.Tensor:
        """Route each token to one expert. gmm requires tokens sorted by expert, so sort and then unsort them."""
        router_weights, expert_indices = self.router(tokens).softmax(-1).max(-1)
        order = expert_indices.argsort()
        group_sizes = (expert_indices[:, None] == torch.arange(EXPERT_COUNT, device=expert_indices.device)).sum(0).int()
        hidden = F.gelu(self.gmm(tokens[order], self.up_weights, group_sizes))
        return self.gmm(hidden, self.down_weights, group_sizes)[order.argsort()] * router_weights[:, None]


def compute_reference_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, sm_scale: float
) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)


def compute_reference_gmm(tokens: torch.Tensor, experts: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    return torch.cat([group @ expert for group, expert in zip(tokens.split(group_sizes.tolist()), experts)])


def train_model(device: torch.device | str, attention: Function, gmm: Function) -> list[float]:
    """Train a new model to count upward from a random start, and return the loss of each step."""
    torch.manual_seed(0)
    layers = (
        nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE),
        TransformerBlock(attention, gmm),
        TransformerBlock(attention, gmm),
        nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE),
    )
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for start in torch.randint(VOCABULARY_SIZE, (STEP_COUNT, BATCH_SIZE, 1)):
        token_ids = ((start + torch.arange(SEQUENCE_LENGTH + 1)) % VOCABULARY_SIZE).to(device)
        loss = F.cross_entropy(model(token_ids[:, :-1]).flatten(0, 1), token_ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    kernels = pallas_aot.load(Path(__file__).parent / "payloads")
    kernel_losses = train_model(torch_xla.device(), kernels["flash_attention"], kernels["gmm"])
    reference_losses = train_model("cpu", compute_reference_attention, compute_reference_gmm)
    print("step  kernels   plain torch")
    for step, (kernel_loss, reference_loss) in enumerate(zip(kernel_losses, reference_losses)):
        print(f"{step:4}  {kernel_loss:.6f}  {reference_loss:.6f}")
