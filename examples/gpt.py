"""Trains a character-level GPT on a text file.

    shardkeep run -n 2 examples/gpt.py [--text FILE] [--steps N]
    torchrun --nproc-per-node 2 examples/gpt.py    # With the workers embedded.
    python examples/gpt.py --engine plain    # The same training in one unsharded process.

Only `distribute` knows of Shardkeep. The loop is PyTorch's usual one. With --resilient it takes its
step numbers from `optimizer.steps()`, which is all that it needs to outlive a crash.
"""

import argparse
import os
import pydoc_data.topics
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from gpt_chaos import with_a_kill
from gpt_model import GPT, generate, muon_and_adamw, next_token_loss
from tqdm import tqdm

import shardkeep.torch as sk


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a character-level GPT on a text file.")
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 text file; by default Python's own reference manual")
    add("--steps", type=positive, default=900)
    add("--batch", type=positive, default=8, help="windows in a step, over all ranks")
    add("--context", type=positive, default=32, help="characters in a window")
    add("--layers", type=positive, default=2)
    add("--width", type=positive, default=384, choices=range(64, 4097, 64), metavar="64N")
    add("--optimizer", default="adamw", choices=["adamw", "muon"])
    add("--level", default="os_g", help="os, os_g or p_g_os")
    add("--engine", default="shardkeep", choices=["shardkeep", "ddp", "plain"])
    add("--resilient", action="store_true", help="outlive faults, and follow changes of size")
    add("--checkpoint-dir", help="the same, and save there and resume from there")
    add("--checkpoint-every", type=positive, default=500, metavar="STEPS")
    add("--chaos", action="store_true", help="as --resilient, and kill a worker on the way")
    add("--losses", type=Path, help="write each step's loss to this file, with the rank appended")
    parser.set_defaults(checkpoint_dir=os.environ.get("SHARDKEEP_CHECKPOINT_DIR") or None)
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def read_text(path: Path | None, context: int) -> str:
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")  # This also drops a byte-order mark.
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}. Give --text a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8, and try again.")
    if "\0" in text:  # UTF-16 without a mark is also valid UTF-8.
        sys.exit(f"{path} is not UTF-8 text (it has zero bytes). Save it as UTF-8, and try again.")
    if len(text) <= context:
        sys.exit(f"{path} has {len(text)} characters. Give a longer text, or a smaller --context.")
    return text


def make_optimizers(kind: str, model: GPT) -> list[torch.optim.Optimizer]:
    adamw: dict[str, Any] = {"betas": (0.9, 0.99), "fused": True}
    if kind == "muon":
        return muon_and_adamw(model, 2e-3, **adamw)
    return [torch.optim.AdamW(model.parameters(), 2e-3, **adamw)]


def distribute(arguments: argparse.Namespace, model: GPT, optimizers: Any) -> torch.nn.Module:
    """Returns the module to call."""
    if arguments.engine == "shardkeep":
        model, optimizers, _ = sk.group_sharded_parallel(model, optimizers, arguments.level)
    if arguments.engine == "ddp":
        torch.distributed.init_process_group("gloo")
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model


def resilient_steps(arguments: argparse.Namespace, optimizer: Any, track: list[Any]) -> Any:
    saving = {"checkpoint_every": arguments.checkpoint_every, "keep_last": 2}
    options = saving if arguments.checkpoint_dir else {}
    return optimizer.steps(
        arguments.steps, track=track, checkpoint_dir=arguments.checkpoint_dir, **options
    )


def print_stages(stages: dict[str, sk.StageStats]) -> None:
    print(f"{'stage':<10}{'busy':>10}{'exposed':>10}{'overlap':>10}{'waiting for peers':>20}")
    for name, stage in stages.items():
        print(
            f"{name:<10}{stage.busy_seconds:>9.2f}s{stage.exposed_seconds:>9.2f}s"
            f"{stage.overlap:>10.0%}{stage.peer_wait_seconds:>19.2f}s"
        )


def main() -> None:
    arguments = parse_arguments()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if arguments.batch < ranks:
        sys.exit(f"--batch {arguments.batch} is too small for {ranks} ranks. Raise it.")
    resilient = arguments.resilient or arguments.chaos or arguments.checkpoint_dir
    text = read_text(arguments.text, arguments.context)
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    windows = torch.tensor([codes[c] for c in text]).unfold(0, arguments.context + 1, 1)

    job = sk.init() if arguments.engine == "shardkeep" else None
    device = job.device if job else torch.device("cpu")
    torch.manual_seed(0)
    model = GPT(len(alphabet), arguments.context, arguments.layers, arguments.width).to(device)
    optimizers = make_optimizers(arguments.optimizer, model)
    # The learning rate warms up, and then falls linearly.
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 50, 1 - 0.9 * step / arguments.steps)
        )
        for optimizer in optimizers
    ]
    module = distribute(arguments, model, optimizers)
    if rank == 0:
        parameters = sum(parameter.numel() for parameter in model.parameters())
        print(f"{parameters:,} parameters, {len(text):,} characters, {ranks} rank(s)")

    losses: list[float] = []
    draw = torch.Generator().manual_seed(0)  # All ranks draw the whole batch, and take their part.
    steps: Iterable[int] = range(arguments.steps)
    if job and resilient:
        steps = resilient_steps(arguments, optimizers[0], track=[*schedulers, losses, draw])
        steps = with_a_kill(steps, arguments.steps // 3) if arguments.chaos and rank == 0 else steps
    interval = 0.1 if sys.stderr.isatty() else 5
    bar = tqdm(total=arguments.steps, unit="step", mininterval=interval, disable=rank != 0)
    for step in steps:
        began = time.perf_counter()
        if job:
            rank, ranks = job.rank, job.world_size
        chosen = torch.randint(len(windows), (arguments.batch,), generator=draw)[rank::ranks]
        loss = next_token_loss(module, windows[chosen].to(device))
        # The factor is 1 if the ranks divide the batch.
        (loss * (len(chosen) * ranks / arguments.batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        # Tracked state is copied at every step, so it should not grow.
        losses[len(losses) if arguments.losses else 1 :] = [loss.item()]
        if job:
            job.record(samples=len(chosen), tokens=len(chosen) * arguments.context, loss=loss)
        speed = arguments.batch * arguments.context / (time.perf_counter() - began)
        bar.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
        bar.update(step + 1 - bar.n)
    bar.close()

    if arguments.losses:
        Path(f"{arguments.losses}.{rank}").write_text("".join(f"{loss}\n" for loss in losses))
    if rank == 0:
        sample = generate(model, windows[0, :1].tolist(), 400, temperature=0.7)
        print(f"\nThe loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model now writes:\n")
        print("".join(alphabet[code] for code in sample), end="\n\n")
        if job:
            print_stages({name: stage for name, stage in job.stage_stats().items() if stage.bytes})
    if arguments.engine == "ddp":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
