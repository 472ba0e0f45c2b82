"""Short runs of the stock trainers, each with dropout and shuffling across epochs.

A case takes a `Run`, and returns the model, and what else must come out the same in every run.
"""

import copy
import json
import os
import signal
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardkeep.torch as sk
from tests.support.processes import words

STEPS = 11  # An epoch has four.
WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(30))]
SHARDING = {"segment_size": 100}


@dataclass
class Run:
    """A fault has a kind, a step, a rank, and how many calls of functions after it to strike.

    It strikes two steps later at the latest.
    """

    folder: Path
    level: str | None  # It is None for the stock trainer, with DDP.
    faults: list
    resume: bool = False
    workers: int = 0

    def log(self, *entry):
        if os.environ["RANK"] == "0":
            with (self.folder / "log").open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def begin(self, step):
        self.log("began", step)
        for number, (kind, at, rank, calls) in enumerate(self.faults):
            mark = self.folder / f"struck-{number}"
            if str(rank) == os.environ["RANK"] and step in (at, at + 2) and not mark.exists():
                sys.setprofile(self._countdown(kind, calls if step == at else 0, mark))

    def _countdown(self, kind, calls, mark):
        left = iter(range(calls))

        def count(*_):
            if next(left, None) is None:
                sys.setprofile(None)
                mark.touch()
                strike(kind)

        return count


def worker_pid():
    members = json.loads(subprocess.check_output(words("shardkeep", "status", "--json")))["members"]
    return members[int(os.environ["RANK"])]["worker_pid"]


def strike(kind):
    """Any other kind is a hang."""
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "worker":
        os.kill(worker_pid(), signal.SIGKILL)
        return
    elif kind == "raise":
        raise RuntimeError("a fault in the script")
    elif kind == "stop":
        os.kill(int(Path("launcher").read_text()), signal.SIGTERM)
    signal.pause()


def tokenizer():
    import tokenizers
    import transformers

    own = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "w0")
    )
    own.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, pad_token="<pad>", eos_token="<eos>"
    )


def gpt2(folder):
    """It is loaded from files, since TRL builds a reference model from them."""
    import transformers

    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=1, eos_token_id=1, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "initial")
    torch.distributed.barrier()
    return transformers.GPT2LMHeadModel.from_pretrained(folder / "initial")


def texts(count, seed):
    rows = torch.randint(2, len(WORDS), (count, 6), generator=torch.Generator().manual_seed(seed))
    return [" ".join(WORDS[token] for token in row) for row in rows]


def hugging_face(run, kind, config, options=(), **arguments):
    import transformers

    import shardkeep.hf

    class Watcher(transformers.TrainerCallback):
        def __init__(self):
            self.steps, self.losses = 0, []

        def on_step_begin(self, args, state, control, **_):
            run.begin(state.global_step)

        def on_step_end(self, args, state, control, **_):
            self.steps += 1

        def on_log(self, args, state, control, logs, **_):
            self.losses += [logs[key] for key in ("loss", "eval_loss", "train_loss") if key in logs]
            run.log("logged", state.global_step, self.losses[-1])

        def on_save(self, args, state, control, **_):
            run.log("saved", state.global_step)

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, **dict(options)}
    settings |= {"max_steps": STEPS, "logging_steps": 2, "save_steps": 3, "save_total_limit": 2}
    settings |= {"learning_rate": 0.01, "adam_epsilon": 1e-4, "bf16": False, "use_cpu": True}
    settings |= {"disable_tqdm": True, "dataloader_num_workers": run.workers}
    if "eval_dataset" in arguments:
        settings |= {"eval_strategy": "steps", "eval_steps": 3}
    if run.level:
        kind = shardkeep.hf.sharded(kind)
        arguments |= {"sharding_level": run.level, "sharding_options": SHARDING}
    args, watcher = config(str(run.folder / "output"), **settings), Watcher()
    trainer = kind(model=gpt2(run.folder), args=args, callbacks=[watcher], **arguments)
    result = trainer.train(resume_from_checkpoint=run.resume)
    keys = "loss", "eval_loss", "grad_norm", "learning_rate", "epoch", "num_tokens", "reward"
    history = [float(log[key]) for log in trainer.state.log_history for key in keys if key in log]
    return trainer.model, [*history, *watcher.losses, watcher.steps, *result[:2]]


def trainer(run):
    import transformers

    def collate(rows):
        """It draws from the generator that dropout uses."""
        tokens = torch.stack(rows)
        return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.1), "labels": tokens}

    rows = list(torch.randint(2, len(WORDS), (28, 8), generator=torch.Generator().manual_seed(0)))
    data = {"train_dataset": rows, "eval_dataset": rows[:8], "data_collator": collate}
    return hugging_face(run, transformers.Trainer, transformers.TrainingArguments, **data)


def phases(run):
    """It trains twice, evaluates and saves in between, and has state all over a subclass."""
    import numpy
    import transformers

    import shardkeep.hf

    class Counter:
        count = 0

    class Weighted(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.weights, self.seen = [1.0] * 99, numpy.zeros(999)
            self.draw, self.counter = numpy.random.default_rng(0), Counter()

        def training_step(self, *args):
            run.begin(self.counter.count)
            self.counter.count += 1
            self.weights[50] += self.draw.random()
            self.seen[500] += 1
            return super().training_step(*args)

        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss * (self.weights[50] + self.seen[500]) if self.model.training else loss

    tokens = torch.randint(2, len(WORDS), (64, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    args = transformers.TrainingArguments(run.folder / "output", max_steps=5, use_cpu=True)
    own = shardkeep.hf.sharded(Weighted)(gpt2(run.folder), args, train_dataset=rows)
    first = own.train(resume_from_checkpoint=run.resume).training_loss
    between = own.evaluate(rows[:8])["eval_loss"], own.state.global_step
    own.save_model(run.folder / "between")
    second = own.train().training_loss
    saved = zlib.crc32((run.folder / "between/model.safetensors").read_bytes())
    return own.model, [first, *between, second, saved]


def trl_case(run, name, columns, options=(), **arguments):
    import datasets
    import trl

    rows = datasets.Dataset.from_dict(columns)
    arguments |= {"train_dataset": rows, "processing_class": tokenizer()}
    kinds = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    return hugging_face(run, *kinds, options, **arguments)


def sft(run):
    return trl_case(run, "SFT", {"text": texts(32, 0)})


def dpo(run):
    answers = {key: [f" {text}" for text in texts(32, len(key))] for key in ("chosen", "rejected")}
    return trl_case(run, "DPO", {"prompt": texts(32, 0), **answers})


def grpo(run):
    def reward(completions, **_):
        return [sum(map(ord, text)) % 5 / 5 for text in completions]

    # Each batch of completions serves two steps, so a fault may come between them.
    options = {"num_generations": 2, "max_completion_length": 4, "num_iterations": 2, "beta": 0.1}
    return trl_case(run, "GRPO", {"prompt": texts(8, 0)}, options, reward_funcs=reward)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + torch.randn(inputs.shape) / 10, target


def samples(count, kind=TensorDataset):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return kind(inputs, inputs.sum(1, keepdim=True).sin())


def mlp(outputs=1, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(32, outputs))


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-4)


def lightning(run):
    import lightning.pytorch as pl
    import torchmetrics

    import shardkeep.lightning

    class Logger(pl.loggers.Logger):
        name, version = "log", 0

        def log_hyperparams(self, *_):
            pass

        def log_metrics(self, metrics, step):
            run.log("logged", step, metrics)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.error = mlp(), torchmetrics.MeanAbsoluteError()
            self.seen = []

        def on_train_batch_start(self, batch, index):
            if index % 2 == 0:
                run.begin(self.global_step)

        def training_step(self, batch, index):
            outputs = self.layers(batch[0])
            self.error(outputs, batch[1])
            self.log(
                "loss", loss := (outputs - batch[1]).square().mean(), on_epoch=True, sync_dist=True
            )
            self.log("error", self.error, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            self.log("validation", (self.layers(batch[0]) - batch[1]).abs().mean(), sync_dist=True)

        def on_train_epoch_end(self):
            self.seen += [
                float(value) for _, value in sorted(self.trainer.callback_metrics.items())
            ]

        def configure_optimizers(self):
            optimizer = adamw(self.parameters())
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "loss_epoch"}

    saving = pl.callbacks.ModelCheckpoint(
        run.folder / "output", save_top_k=-1, every_n_train_steps=3, save_last=True
    )
    options = {"max_steps": STEPS, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    options |= {"val_check_interval": 4, "log_every_n_steps": 1, "enable_model_summary": False}
    own = shardkeep.lightning.ShardkeepStrategy(run.level, **SHARDING) if run.level else "ddp"
    fit = pl.Trainer(
        accelerator="cpu", devices=2, strategy=own, logger=Logger(), callbacks=[saving], **options
    )
    module = Module()
    data = DataLoader(samples(64, Noisy), 4, shuffle=True, num_workers=run.workers)
    fit.fit(module, data, DataLoader(samples(16), 4), ckpt_path="last" if run.resume else None)
    (validated,) = fit.validate(module, DataLoader(samples(16), 4), verbose=False)
    files = sorted(path.name for path in (run.folder / "output").glob("*.ckpt"))
    assert files == [*(f"epoch={step // 4}-step={step}.ckpt" for step in (3, 6, 9)), "last.ckpt"]
    return module, [*module.seen, validated["validation"], fit.global_step]


def averaging(run):
    """Its callback keeps state by `on_save_checkpoint`, and writes the weights as `fit` ends."""
    import lightning.pytorch as pl

    import shardkeep.lightning

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, batch):
            run.begin(self.global_step)
            return (self.layers(batch[0]) - batch[1]).square().mean()

        def on_train_end(self):
            run.log("ended")

        def configure_optimizers(self):
            return adamw(self.parameters())

    strategy, module = shardkeep.lightning.ShardkeepStrategy(run.level), Module()
    options = {"max_steps": STEPS, "logger": False, "default_root_dir": run.folder}
    fit = pl.Trainer(strategy=strategy, callbacks=[pl.callbacks.WeightAveraging()], **options)
    fit.fit(module, DataLoader(samples(32), 4, shuffle=True), ckpt_path="last")
    run.begin(STEPS)
    return module, [fit.global_step]


def accelerate(run):
    import accelerate

    import shardkeep.hf

    saving = accelerate.utils.ProjectConfiguration(
        run.folder / "output", automatic_checkpoint_naming=True
    )
    options = {"cpu": True, "gradient_accumulation_steps": 2, "project_config": saving}
    if run.level:
        options |= {"sharding_level": run.level, "sharding_options": SHARDING}
    accelerator = (shardkeep.hf.Accelerator if run.level else accelerate.Accelerator)(**options)
    model, data, losses = mlp(), samples(64), []
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    saves = {"track": [losses], "checkpoint_dir": run.folder / "ckpt"}
    for batch in optimizer.steps(2 * STEPS, **saves) if run.level else range(2 * STEPS):
        if batch % 2 == 0:
            run.begin(batch // 2)
        inputs, targets = data[sk.init().batch_indices(batch, len(data), 8)]
        with accelerator.accumulate(model):
            accelerator.backward(loss := (model(inputs) - targets).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach()).item())
        if batch % 6 == 5:
            accelerator.save_state()
    return accelerator.unwrap_model(model), [*losses, accelerator.save_iteration]


def gan(run):
    """The generator is stepped on the critic's new weights, and an average reads its own."""
    job, data, losses = sk.init(), samples(32), []
    generator, critic = mlp(8, seed=1), mlp(seed=2)
    models, optimizers = (
        [generator, critic],
        [adamw(generator.parameters()), adamw(critic.parameters())],
    )
    if run.level:
        sk.group_sharded_parallel(generator, optimizers[0], run.level, **SHARDING)
    average = copy.deepcopy(generator).requires_grad_(False)
    if run.level:
        sk.group_sharded_parallel(critic, optimizers[1], "os_g")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[1], 4, 0.5)
    torch.manual_seed(job.rank)

    def learn(which, loss):
        optimizers[which].zero_grad()
        loss.backward()
        for parameter in () if run.level else models[which].parameters():
            parameter.grad = job.all_reduce(parameter.grad, "mean")
        optimizers[which].step()
        losses.append(job.all_reduce(loss.item()))

    saves = {"track": [average, losses], "checkpoint_dir": run.folder / "ckpt"}
    for step in job.steps(STEPS, **saves) if run.level else range(STEPS):
        run.begin(step)
        real, _ = data[job.batch_indices(step, len(data), 8)]
        for _ in range(2):
            fake = generator(torch.randn(4, 8)).detach()
            learn(1, (critic(fake).sigmoid() - critic(real).sigmoid()).mean())
        learn(0, -critic(generator(torch.randn(4, 8))).sigmoid().mean())
        scheduler.step()
        with torch.no_grad():
            for mean, new in zip(average.parameters(), generator.parameters(), strict=True):
                mean.lerp_(new, 0.1)
    return nn.ModuleList([*models, average]), losses


def muon(run):
    job, model, losses = sk.init(), mlp(), []
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 0.01),
        adamw([p for p in model.parameters() if p.ndim != 2]),
    ]
    sk.group_sharded_parallel(model, optimizers, run.level, **SHARDING)
    torch.manual_seed(job.rank)
    loader = DataLoader(samples(16, Noisy), 4, shuffle=True, num_workers=run.workers)
    steps = job.steps(STEPS, track=[losses], checkpoint_dir=run.folder / "ckpt")
    for step, (inputs, targets) in zip(steps, sk.follow(loader), strict=False):
        run.begin(step)
        (model(inputs) - targets).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            losses.append(job.all_reduce((model(inputs) - targets).abs().mean().item()))
    return model, losses
