"""A small GPT in plain PyTorch that keeps packed documents apart."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor, allowed: Tensor) -> Tensor:
        queries, keys, values = self.project(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=allowed)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class TinyGPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int = 32, heads: int = 2, layers: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, input_ids: Tensor, position_ids: Tensor, segment_ids: Tensor) -> Tensor:
        # Padding is a segment too, so every position has something to attend to.
        allowed = torch.tril(segment_ids[:, None, :, None] == segment_ids[:, None, None, :])
        states = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            states = block(states, allowed)
        return self.head(states)


def summed_loss(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Targets are shifted already, and cross_entropy leaves out those of -100. `weights` are `loss_weights`."""
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.sum() if weights is None else (losses * weights.flatten()).sum()
