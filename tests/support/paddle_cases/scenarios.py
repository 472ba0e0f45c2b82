"""The examples, and the scenarios with which Paddle tests its own sharding."""

import functools
import importlib

import numpy
import paddle
from paddle import nn
from paddle_model import train

from tests.support.paddle_cases.common import Run, arrays, assert_close
from tests.support.paddle_cases.loops import enabled_scaler

SIZES = {"buffer_max_size": 2**21, "segment_size": 2**10}


def example(job, name, **options):
    module = importlib.import_module(name)
    with paddle.utils.unique_name.guard():
        plain, optimizer = module.build()
        train(plain, optimizer, range(8))
    with paddle.utils.unique_name.guard():
        assert_close(arrays(module.main(8, **options).state_dict()), arrays(plain.state_dict()))
    if "output" in options:
        job.barrier()
        for file, owner in (("model.pdmodel", plain), ("model.pdopt", optimizer)):
            saved = paddle.load(f"{options['output']}/{file}")
            assert_close(arrays(saved), arrays(owner.state_dict()))
            owner.set_state_dict(saved)


class HalfLinear(nn.Linear):
    """Paddle has no product of halves on a CPU."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.astype("float32"), self.bias.astype("float32"))


def plain(linear=nn.Linear):
    return nn.Sequential(linear(1000, 1000), linear(1000, 1000), linear(1000, 10))


def with_a_shared_layer():
    shared = nn.Linear(1000, 1000)
    parents = [nn.Sequential(shared, nn.Tanh()) for _ in range(3)]
    norm = nn.Unflatten(1, [1000, 1, 1]), nn.GroupNorm(10, 1000), nn.Flatten()
    return nn.Sequential(*parents, *norm, nn.Linear(1000, 10))


def scenario(run, same_data=False, parts=1, make=plain, dtype=None, exclude=lambda model: []):
    model = make(HalfLinear).to(dtype=dtype) if dtype else make()
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(
        1e-3, epsilon=1e-4, parameters=model.parameters(), weight_decay=1e-5, grad_clip=clip
    )
    scaler = enabled_scaler() if dtype else paddle.amp.GradScaler(enable=False)
    run.wrap(model, optimizer, scaler=scaler, exclude_layer=exclude(model))
    for step in range(3):
        values = numpy.random.default_rng(step).standard_normal((2, 100, 1000), numpy.float32)
        values = values[:1] if same_data else values[run.share[0] :: run.share[1]]
        for inputs in paddle.to_tensor(values).reshape([parts, -1, 1000]):
            loss = nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
            scaler.scale(loss / parts).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    assert not run.job or optimizer.committed_steps == 3
    assert scaler.is_enable() == bool(dtype)
    return model, paddle.optimizer.SGD(parameters=model.parameters())


def weights(job, level="os_g", options=None, **arguments):
    run = Run(job, level=level, **SIZES | (options or {}))
    return run.result_of(functools.partial(scenario, **arguments))


def float32(job, same_data):
    of = functools.partial(weights, job, same_data=same_data)
    expected = of("os")
    assert_close(expected, weights(None, same_data=same_data))
    assert_close(of("os_g", {"reduce_overlap": False}), expected, 1e-6, 0)
    assert_close(of("os_g", {"broadcast_overlap": True, "broadcast_groups": 2}), expected, 1e-6, 0)
    assert_close(of("p_g_os", {"sync_comm": same_data}), expected, 1e-6, 1e-6)
    level = "os_g" if same_data else "p_g_os"
    assert_close(of(level, parts=5), expected, 1e-5, 1e-5)
    assert_close(of(level, {"offload": True}), expected, 1e-6, 1e-8)


def halves(job, dtype):
    second = weights(job, dtype=dtype)
    assert_close(weights(job, "p_g_os", dtype=dtype), second, 1e-4, 1e-3)
    assert_close(second, weights(None), 1e-2, 3e-3)


def shared_and_excluded(job):
    of = functools.partial(weights, make=with_a_shared_layer)
    second = of(job)
    assert_close(second, of(None), atol=1e-5)
    for exclude in (lambda _: ["GroupNorm"], lambda model: [id(model[4])]):
        assert_close(of(job, "p_g_os", {"segment_size": 0}, exclude=exclude), second, 1e-6, 1e-4)
