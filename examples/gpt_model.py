"""Defines a small GPT in plain PyTorch, which the demo and the benchmark share."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        projected = self.query_key_value(self.attention_norm(x))
        query, key, value = projected.view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.mlp_norm(x))  # type: ignore[no-any-return]


class GPT(nn.Module):
    """Predicts each next token. The output layer may be tied to the embedding."""

    def __init__(
        self,
        vocabulary: int,
        context: int,
        layers: int,
        width: int,
        tied: bool = True,
        heads: int | None = None,
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        heads = heads or max(1, width // 64)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(_embed(self, tokens))))  # type: ignore[no-any-return]


def muon_and_adamw(model: GPT, rate: float, **adamw: Any) -> list[torch.optim.Optimizer]:
    """Muon takes the matrices of the blocks, and AdamW the embeddings, norms and biases."""
    matrices = {id(p): p for p in model.blocks.parameters() if p.ndim == 2}
    others = [p for p in model.parameters() if id(p) not in matrices]
    return [
        torch.optim.Muon(list(matrices.values()), rate, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, rate, **adamw),
    ]


class Stage(nn.Module):
    """Holds one of `count` pipeline stages of an untied GPT. Its layers keep their names."""

    def __init__(self, whole: GPT, index: int, count: int) -> None:
        super().__init__()
        self.first, self.last = index == 0, index == count - 1
        if self.first:
            self.tokens, self.positions = whole.tokens, whole.positions
        layers = len(whole.blocks)
        self.blocks = whole.blocks[index * layers // count : (index + 1) * layers // count]
        if self.last:
            self.norm, self.head = whole.norm, whole.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.blocks(_embed(self, x) if self.first else x)
        if self.last:
            y = self.head(self.norm(y))
        return y


def _embed(model: GPT | Stage, tokens: torch.Tensor) -> torch.Tensor:
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return model.tokens(tokens) + model.positions(places)  # type: ignore[no-any-return]


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def next_token_loss(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """Returns the loss of predicting all but the first token of each row from those before it."""
    return token_loss(model(windows[:, :-1]), windows[:, 1:])


@torch.no_grad()
def generate(model: GPT, prompt: list[int], count: int, temperature: float) -> list[int]:
    """Returns the prompt and `count` tokens sampled after it."""
    tokens = list(prompt)
    for _ in range(count):
        logits = model(torch.tensor([tokens[-model.context :]], device=model.norm.weight.device))[
            0, -1
        ]
        tokens.append(int(torch.multinomial((logits / temperature).softmax(-1), 1)))
    return tokens
