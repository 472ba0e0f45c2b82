"""A Llama with random weights, and its data, for the race on a GPU."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

COMPUTE = torch.bfloat16


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    rows: int  # Of a batch, on each rank.
    length: int

    def batch(self, step: int, rank: int) -> torch.Tensor:
        """Tokens of a skewed distribution, so that there is something to learn."""
        generator = torch.Generator().manual_seed(step * 4096 + rank)
        uniform = torch.rand(self.rows, self.length + 1, generator=generator)
        return (uniform**8 * self.vocabulary).long()


# The GPU's has 1.1 billion parameters. The CPU's is only for rehearsing.
SHAPES = {
    "cuda": Shape(22, 2048, 5632, heads=16, key_heads=4, vocabulary=32000, rows=2, length=2048),
    "cpu": Shape(2, 128, 640, heads=4, key_heads=2, vocabulary=512, rows=1, length=16),
}


# These two layers cast their weights as autocast would, which costs nothing under an engine that
# hands them bfloat16. So every engine runs the same kernels on the same activations.
class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.linear(input, self.weight.to(COMPUTE))


class Norm(nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight.to(COMPUTE), 1e-5)


def rotate(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * rotation[0] + torch.cat([-second, first], -1) * rotation[1]


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.width // shape.heads
        self.attention_norm = Norm(shape.width)
        self.query = Linear(shape.width, shape.width)
        self.key = Linear(shape.width, shape.key_heads * self.head_size)
        self.value = Linear(shape.width, shape.key_heads * self.head_size)
        self.output = Linear(shape.width, shape.width)
        self.mlp_norm = Norm(shape.width)
        self.gate = Linear(shape.width, shape.hidden)
        self.up = Linear(shape.width, shape.hidden)
        self.down = Linear(shape.hidden, shape.width)

    def forward(self, x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            rotate(query, rotation), rotate(key, rotation), value, is_causal=True, enable_gqa=True
        )
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        result: torch.Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return result


class Llama(nn.Module):
    """Its weights are float32. Its forward takes tokens, and returns the loss."""

    rotation: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = Norm(shape.width)
        self.head = Linear(shape.width, shape.vocabulary)
        half = shape.width // shape.heads // 2
        rates = 10000 ** -(torch.arange(half) / half)
        angles = (torch.arange(shape.length)[:, None] * rates).repeat(1, 2)
        rotation = torch.stack([angles.cos(), angles.sin()]).to(COMPUTE)
        self.register_buffer("rotation", rotation, persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens[:, :-1]).to(COMPUTE)
        for block in self.blocks:
            x = block(x, self.rotation)
        logits = self.head(self.norm(x)).float()
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
