"""Implements the PyTorch adapter's public functions."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from shardkeep.core.engine import NoSync, engine_of
from shardkeep.core.options import Options
from shardkeep.core.saving import output_folder, save_whole, state_of
from shardkeep.errors import UsageError
from shardkeep.job import Job
from shardkeep.torch._adoption import watch_optimizers
from shardkeep.torch._engine import Engine
from shardkeep.torch._runtime.job import join
from shardkeep.torch._state.state_dicts import weights_as_built
from shardkeep.torch._wrapping import Postponed, Wrapping, wrap

Model = TypeVar("Model", bound=torch.nn.Module)
Scaler = TypeVar("Scaler")
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def init() -> Job[torch.device]:
    """Joins the job, if that has not happened yet, and returns it.

    On a GPU this also makes `job.device` the current device.
    """
    return join()


def group_sharded_parallel(
    model: Model,
    optimizer: Optimizers,
    level: str,
    scaler: Scaler | None = None,
    group: Any = None,
    offload: bool = False,
    sync_buffers: bool = False,
    buffer_max_size: int | None = None,
    segment_size: int = 2**16,
    sync_comm: bool = False,
    dp_group: Any = None,
    exclude_layer: Iterable[Any] | None = None,
    *,
    reduce_overlap: bool = True,
    broadcast_overlap: bool = True,
    broadcast_groups: int = 1,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    replicas: int | None = None,
    name: str | None = None,
    init_fn: Callable[[torch.nn.Module], None] | None = None,
    weights: str | os.PathLike[str] | None = None,
    step_group: Any = None,
) -> tuple[Model, Any, Scaler | None]:
    """Shards the training of `model` over a group, and returns the very objects it was given.

    Every rank of the group calls this with the same model, and gets the first rank's weights and
    buffers. From then on gradients are averaged over the group, and each rank does its share of
    `optimizer.step()`. An optimizer gains `steps`, `clip_grad_norm_`, `synchronize` and
    `committed_steps`, and the model `no_sync`. A later call for the same model adds optimizers to
    it, and uses only the first three arguments.

    Args:
        optimizer: any optimizer that treats its tensors one by one, a list of them, or None.
        level: "os" shards the optimizer's state, "os_g" the gradients too, and "p_g_os" also
            the parameters.
        scaler: a stock `GradScaler`, which needs no change.
        group: None for all ranks, or from `new_group`, or a process group or 1-D mesh.
        offload: whether a GPU's optimizer state and update are on the host.
        sync_buffers: whether all ranks get the first's buffers before each training forward, and
            at each step.
        buffer_max_size: the most elements in a bucket. By default buckets are sized for the device
            and the model, and 0 turns fusion off.
        segment_size: at "p_g_os", parameters of at most this many elements stay whole.
        sync_comm: at "p_g_os", turns prefetching off.
        dp_group: the ranks that have this one's place in other such groups. Those hold replicas of
            the shards, and gradients are averaged over all.
        exclude_layer: classes, their names, modules or their ids, whose own parameters stay whole.
        reduce_overlap: whether backward goes on while gradients are being reduced.
        broadcast_overlap: whether `step()` returns before the new weights have arrived.
        broadcast_groups: how many communicators share the broadcast.
        param_dtype: what float32 parameters are cast to. Their masters stay in float32.
        reduce_dtype: the type in which gradients travel. They are always summed in float32.
        replicas: 1 gives each shard a twin on another worker; by default as the job was started.
        name: what status and errors call the model; by default its class.
        init_fn: is applied to each module, children first, to fill a model on the meta device.
        weights: a safetensors file, index or folder that fills the model, after `init_fn`.
        step_group: the ranks of all parts of a model that is on a mesh or in a pipeline. They share
            one norm, vote and checkpoint. docs/meshes.md gives the default.

    Raises:
        UsageError: for what is not supported, and when the ranks disagree. The model and the
            optimizer are then as they were, unless it is `init_fn` that has failed.
    """
    options = Options.from_call(locals())
    no_sync = getattr(model, "no_sync", None)
    if isinstance(no_sync, NoSync):
        _add_optimizers(options)
    elif isinstance(no_sync, Postponed):
        no_sync.wrapping.options.optimizers.extend(options.optimizers)
    else:
        wrap(Wrapping(options, init_fn, weights, (group, dp_group, step_group)))
        watch_optimizers()
    return model, optimizer, scaler


def _add_optimizers(options: Options) -> None:
    engine = engine_of(options.model)
    assert isinstance(engine, Engine)
    own = next((o for o in engine.options.members if o.model is options.model), engine.options)
    if options.level != own.level:
        raise UsageError(
            f'the model is sharded already, at the level "{own.level}". Pass that level to add an '
            "optimizer to it."
        )
    engine.add_optimizers(options.optimizers)
    engine.follow_changes()


def save_group_sharded_model(
    model: torch.nn.Module,
    output: str | os.PathLike[str],
    optimizer: Optimizers = None,
) -> None:
    """Writes `model.pt`, and `optimizer.pt` if one is given, into the folder `output`.

    They are whole state dicts that plain PyTorch loads, and a list of optimizers gives a list.
    Weights that `param_dtype` has cast are saved in float32. One rank is enough, and every rank
    that calls this writes the same files.
    After a restart or a resume it writes nothing in the part of the script that is past.
    """
    engine = engine_of(model)
    assert isinstance(engine, Engine)
    if engine.has_parts:
        raise UsageError(
            "this rank holds only a part of the model. Call sk.save on all ranks, and then "
            "`shardkeep checkpoint export` for the whole weights."
        )
    if (folder := output_folder(output, engine)) is None:
        return
    save_whole(torch.save, weights_as_built(engine.shards, model), folder / "model.pt")
    if optimizer is not None:
        save_whole(torch.save, state_of(optimizer), folder / "optimizer.pt")
