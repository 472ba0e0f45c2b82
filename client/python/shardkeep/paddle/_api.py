"""Implements the Paddle adapter's public functions."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import paddle

from shardkeep import job as neutral
from shardkeep.batches import DATA_SHARES
from shardkeep.core import saving
from shardkeep.core.checkpoints import Foreign, directory_of
from shardkeep.core.engine import engine_of, engine_of_optimizer, setting_up
from shardkeep.core.groups import Groups, Ranks, default_step_group, ranks_of
from shardkeep.core.options import Options
from shardkeep.core.wraps import WRAPS
from shardkeep.errors import UsageError
from shardkeep.job import Group, Job
from shardkeep.mesh import ProcessMesh
from shardkeep.paddle import _internals
from shardkeep.paddle._engine import Engine, check_overlap
from shardkeep.paddle._job import DTYPES, join, stream
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._optimizers import count_moments, kind_of
from shardkeep.session import session

Model = TypeVar("Model")
Scaler = TypeVar("Scaler")


def init() -> Job[str]:
    """Joins the job, if that has not happened yet, and returns it. It sets Paddle's device."""
    return join()


def new_group(
    ranks: Iterable[int] | None = None, backend: Any = None, timeout: Any = None
) -> Group:
    """Returns the subgroup of these ranks, by default all. Any rank may call this, alone.

    The job's transport and deadline apply, whatever `backend` and `timeout` say.
    """
    size = join().world_size
    return neutral.new_group(range(size) if ranks is None else ranks)


def _ranks_of(argument: str, group: Any) -> Ranks:
    if isinstance(group, paddle.distributed.communication.group.Group):
        group = group.ranks
    elif isinstance(group, ProcessMesh | paddle.distributed.ProcessMesh) and group.ndim == 1:
        group = group.process_ids
    return ranks_of(argument, group)


def _arrange(manifest: Manifest, group: Any, dp_group: Any) -> Groups:
    sharers, across = _ranks_of("group", group), _ranks_of("dp_group", dp_group)
    pieces, ranks = manifest.pieces.values(), range(session().world_size)
    everyone = default_step_group(sharers, across, related=bool(pieces))
    peers = tuple(sorted({rank for piece in pieces for rank in piece.grid.ranks}))
    if pieces and not sharers:
        if len(peers) < len(ranks):
            raise UsageError(
                f"the parameters' meshes have only the ranks {list(peers)}, so it is not known "
                "which ranks average their gradients. Pass those as group, such as mesh['dp']."
            )
        sharers = tuple(sorted(set.intersection(*(piece.holders(ranks) for piece in pieces))))
    return Groups(sharers, across, everyone, peers, False)


def _check_meshes(manifest: Manifest, options: Options) -> None:
    """Refuses all that would leave a parameter on a mesh without its values for a time."""
    check_overlap(manifest, options.broadcast_overlap)
    if manifest.pieces and (options.level == "p_g_os" or len(options.optimizers) > 1):
        raise UsageError(
            "a parameter on a mesh cannot wait for its values, as Paddle aborts on one without "
            'memory. Use the level "os" or "os_g", and one optimizer.'
        )


def group_sharded_parallel(
    model: Model,
    optimizer: Any,
    level: str,
    scaler: Scaler | None = None,
    group: Any = None,
    offload: bool = False,
    sync_buffers: bool = False,
    buffer_max_size: int | None = None,
    segment_size: int = 2**20,
    sync_comm: bool = False,
    dp_group: Any = None,
    exclude_layer: Iterable[Any] | None = None,
    *,
    reduce_overlap: bool = True,
    broadcast_overlap: bool = False,
    broadcast_groups: int = 1,
    reduce_dtype: Any = None,
    replicas: int | None = None,
    name: str | None = None,
) -> tuple[Model, Any, Scaler | None]:
    """Shards the training of `model` over a group, and returns the very objects it was given.

    The positional arguments are Paddle's, and the others those of `shardkeep.torch`, which
    describes them all. `optimizer` may be a list of optimizers, or None for a frozen model.
    `broadcast_overlap` is off by default: see docs/paddle.md.

    Raises:
        UsageError: for what is not supported, and when the ranks disagree. The model and the
            optimizer are then as they were.
    """
    options = Options.from_call(locals())
    dtypes = {str(dtype).removeprefix("paddle."): own for dtype, own in DTYPES.items()}
    if (wire_dtype := dtypes.get(str(reduce_dtype or "float32").removeprefix("paddle."))) is None:
        raise UsageError(f"reduce_dtype is {reduce_dtype!r}. Use one of {list(dtypes)}, or None.")
    kinds = list(map(kind_of, options.optimizers))
    manifest = Manifest(model, options.optimizers)
    _check_meshes(manifest, options)
    whole = options.excluded_layers(options.model.sublayers(include_self=True), paddle.nn.Layer)
    excluded = [p for layer in whole for p in _internals.parameters_of(layer).values()]
    sharded = options.choose_sharded(parameter.size for parameter in manifest.parameters)
    sharded -= {manifest.indices.get(id(parameter)) for parameter in excluded}
    moments = max(map(count_moments, options.optimizers, kinds), default=0)
    spec = options.spec(manifest.specs(sharded), wire_dtype, moments)
    device = join().device
    if any(p.place.is_cpu_place() != (device == "cpu") for p in manifest.parameters):
        raise UsageError(f"the model is not on {device}. Call sk.init() before building it.")
    groups = _arrange(manifest, group, dp_group)
    native = session().open(spec, groups.arrangement(), stream())
    native.set_prefetch(not sync_comm)
    WRAPS.count += 1
    with setting_up(native):
        engine = Engine(native, options, kinds, manifest, sharded)
        if len(groups.group) in (0, session().world_size) and not manifest.pieces:
            engine.start_as_the_first()
    engine.install()
    if any(len({*piece.grid.ranks} & {*groups.group}) > 1 for piece in manifest.pieces.values()):
        engine.compare_inputs()
    if engine.has_parts:
        DATA_SHARES[engine] = groups.data_share()
    return model, optimizer, scaler


def load(
    directory: str | os.PathLike[str],
    optimizer: Any,
    track: Iterable[Any] | None = None,
    *,
    names: Mapping[str, str] | None = None,
    transposed: Iterable[str] | None = None,
) -> int:
    """Loads a checkpoint, or the newest whole one in `directory`, and returns its number of steps.

    All ranks call it. With `names` or `transposed`, it is one that PyTorch has saved, and gives the
    weights, the buffers and the optimizer's state.

    Args:
        names: PyTorch's names of parameters and buffers by this model's, where they differ.
        transposed: the matrices whose axes PyTorch has the other way round; by default the weights
            of all `Linear` layers.
    """
    if names is None and transposed is None:
        return saving.load(directory, optimizer, track)
    listed = isinstance(optimizer, list | tuple) and optimizer
    engine = engine_of_optimizer(optimizer[0] if listed else optimizer)
    assert isinstance(engine, Engine)
    engine.follow_changes()
    manifest, given = engine.manifest, dict(names or {})
    swapped = frozenset(manifest.linear_weights if transposed is None else transposed)
    known = {name: name for name in (*manifest.names, *manifest.buffers)}
    for name in sorted((given.keys() - known.keys()) | (swapped - {*manifest.names})):
        raise UsageError(f'the model has no "{name}". Use the names of its state_dict().')
    for name, (_, key) in manifest.buffers.items():
        known[name] = name.removesuffix(key) + _internals.STATISTICS.get(key, key)
    engine.checkpoints.retrack(track)
    foreign = Foreign(known | given, swapped)
    return engine.checkpoints.load_now(directory_of("directory", directory), foreign)


def save_group_sharded_model(model: Any, output: Any, optimizer: Any = None) -> None:
    """Writes `model.pdmodel`, and `model.pdopt` if an optimizer is given, into the folder `output`.

    Both are whole, and plain Paddle loads them. A list of optimizers gives a list of their states.
    One rank is enough. After a restart or a resume it writes nothing in the part of the script that
    is past.
    """
    engine = engine_of(model)
    assert isinstance(engine, Engine)
    if engine.manifest.pieces:
        raise UsageError(
            "this rank holds only a part of the model. Call sk.save on all ranks, and then "
            "`shardkeep checkpoint export` for the whole weights."
        )
    if (folder := saving.output_folder(output, engine)) is None:
        return
    saving.save_whole(paddle.save, model.state_dict(), folder / "model.pdmodel")
    if optimizer is not None:
        saving.save_whole(paddle.save, saving.state_of(optimizer), folder / "model.pdopt")
