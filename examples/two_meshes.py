"""A model on two meshes: shardkeep run -n 4 examples/two_meshes.py

The first weight is sharded over ranks 0 and 1, the second over ranks 2 and 3, and the activation
moves between them. Every rank runs this same program.
"""

import torch
from torch import nn

import shardkeep.torch as sk

WIDTH, HIDDEN, CLASSES = 16, 31, 10


class TwoMeshes(nn.Module):
    def __init__(self, first: sk.ProcessMesh, second: sk.ProcessMesh) -> None:
        super().__init__()
        self.first, self.second = first, second
        w0 = nn.Parameter(torch.randn(WIDTH, HIDDEN) / WIDTH**0.5)
        w1 = nn.Parameter(torch.randn(HIDDEN, CLASSES) / HIDDEN**0.5)
        self.w0 = sk.shard_tensor(w0, first, [sk.Shard(0)])
        self.w1 = sk.shard_tensor(w1, sk.DistAttr(second, [None, "x"]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = sk.shard_tensor(x, self.first, [sk.Shard(1)]) @ self.w0
        scores: torch.Tensor = sk.reshard(hidden, self.second, [sk.Replicate()]) @ self.w1
        return scores


def main() -> None:
    job = sk.init()
    first, second = sk.ProcessMesh([0, 1], ["x"]), sk.ProcessMesh([2, 3], ["x"])
    everywhere = sk.ProcessMesh([0, 1, 2, 3])
    torch.manual_seed(0)
    model = TwoMeshes(first, second)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    sk.group_sharded_parallel(model, optimizer, "os_g")

    truth = torch.randn(WIDTH, CLASSES, device=job.device)
    for step in range(60):
        x = torch.randn(32, WIDTH, device=job.device)
        scores = sk.local(sk.reshard(model(x), everywhere, [sk.Replicate()]))
        loss = nn.functional.cross_entropy(scores, (x @ truth).argmax(1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if job.rank == 0 and step % 10 == 9:
            print(f"step {step + 1}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
