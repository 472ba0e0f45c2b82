"""Joins the job."""

import functools
import os
from typing import Any

import paddle

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.job import Job, job_on
from shardkeep.paddle import _internals
from shardkeep.session import Framework, attach, session

DTYPES = {
    paddle.float32: _native.DType.FLOAT32,
    paddle.bfloat16: _native.DType.BFLOAT16,
    paddle.float16: _native.DType.FLOAT16,
}
# paddle.distributed.launch has its own names for torchrun's variables.
_VARIABLES = {
    "RANK": "PADDLE_TRAINER_ID",
    "WORLD_SIZE": "PADDLE_TRAINERS_NUM",
    "LOCAL_RANK": "PADDLE_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "PADDLE_LOCAL_SIZE",
}
_stores: list[Any] = []


def store() -> Any:
    """Returns the store that Paddle's collectives also use. All ranks make the first call."""
    if "PADDLE_MASTER" not in os.environ:
        if "MASTER_PORT" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
            raise UsageError(
                "the ranks cannot find each other. Start them with shardkeep run or "
                "paddle.distributed.launch."
            )
        os.environ["PADDLE_MASTER"] = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    # The libuv server crashes if ranks disconnect while rank 0 exits.
    paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})
    _stores[:] = [_internals.global_store()]
    return _stores[0]


def has_process_group() -> bool:
    return bool(_stores) or paddle.distributed.is_initialized()


def _share(rank: int, size: int, text: str) -> str:
    if rank == 0:
        store().set("shardkeep", text)
    return bytes(store().get("shardkeep")).decode()


def _default_device() -> tuple[str, int]:
    kind, _, index = paddle.get_device().partition(":")
    return ("cuda", -1 if "LOCAL_RANK" in os.environ else int(index)) if index else (kind, -1)


def _release_memory() -> None:
    if paddle.is_compiled_with_cuda():
        paddle.device.cuda.empty_cache()


def join() -> Job[str]:
    for ours, theirs in _VARIABLES.items():
        if theirs in os.environ:
            os.environ.setdefault(ours, os.environ[theirs])
    if "PADDLE_MASTER" in os.environ:
        os.environ.setdefault("MASTER_ADDR", os.environ["PADDLE_MASTER"].rpartition(":")[0])
    attach(Framework(lambda: None, _default_device, _share, lambda: None, _release_memory))
    return _job()


@functools.cache
def _job() -> Job[str]:
    device = f"gpu:{session().device_index}" if on_gpu() else "cpu"
    paddle.set_device(device)
    return job_on(device)


def on_gpu() -> bool:
    return session().device == "cuda"


def stream() -> int:
    """Returns the handle of the current CUDA stream, or 0 on a CPU."""
    if not on_gpu():
        return 0
    return int(paddle.device.current_stream().stream_base.cuda_stream)
