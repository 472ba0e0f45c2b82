"""Shows what the adapter expects of each of Paddle's private names."""

import os
import sys
from unittest import mock

import paddle
import paddle.distributed as dist
from paddle import nn

from shardkeep.core.private import find
from shardkeep.paddle import _internals as private
from tests.support.internals import run_cases
from tests.support.processes import taken_port


def weight(backward=False):
    parameter = paddle.create_parameter(
        [2], "float32", default_initializer=nn.initializer.Constant(1)
    )
    if backward:
        (3 * parameter).sum().backward()
    return parameter


def adamw(**options):
    return paddle.optimizer.AdamW(parameters=[weight(backward=True)], **options)


# ---- Tensors and autograd


def Parameter():
    assert type(nn.Linear(2, 2).weight) is private.Parameter
    assert private.Parameter([2], paddle.float32, name="ours").name == "ours"


def has_memory():
    assert private.has_memory(weight())
    assert not private.has_memory(paddle.Tensor())


def free_memory():
    private.free_memory((parameter := weight()).get_tensor())
    assert (private.has_memory(parameter), parameter.shape) == (False, [2])


def share_memory():
    private.share_memory(values := paddle.zeros([2]), parameter := weight())
    assert parameter.data_ptr() == values.data_ptr()


def take_contents():
    private.take_contents(parameter := weight(), paddle.zeros([3]))
    assert parameter.tolist() == [0, 0, 0]


def local_piece():
    place = {"process_mesh": dist.ProcessMesh([0]), "placements": [dist.Replicate()]}
    piece = private.local_piece(paddle.Tensor(paddle.ones([2]), dims=[2], **place))
    assert (piece.is_dist(), piece.tolist()) == (False, [1, 1])


def GRADIENT():
    optimizer = paddle.optimizer.SGD(parameters=[weight(backward=True)])
    with mock.patch.object(private.Parameter, private.GRADIENT, return_value=None) as read:
        optimizer.step()
    read.assert_called()


def GRADIENT_VALUE():
    assert getattr(weight(backward=True), private.GRADIENT_VALUE)().shape() == [2]


def gradient_of():
    assert private.gradient_of(weight()) is None
    assert private.gradient_of(weight(backward=True)).tolist() == [3, 3]


def ADD_GRADIENT_HOOK():
    parameter, seen = weight(), []
    getattr(parameter, private.ADD_GRADIENT_HOOK)(lambda: seen.append(parameter.grad.tolist()))
    (3 * parameter).sum().backward()
    assert seen == [[3, 3]]


def at_end_of_backward():
    parameter, seen = weight(), []
    product = 3 * parameter
    product.register_hook(lambda _: private.at_end_of_backward(lambda: seen.append(parameter.grad)))
    product.sum().backward()
    weight(backward=True)
    assert [gradient.tolist() for gradient in seen] == [[3, 3]]


def GeneratorState():
    state = private.GeneratorState.__new__(private.GeneratorState)
    state.__setstate__(paddle.get_rng_state()[0].__getstate__())
    expected = paddle.rand([2]).tolist()
    paddle.set_rng_state([state])
    assert paddle.rand([2]).tolist() == expected


def cpu_generator():
    draws = []
    for _ in range(2):
        private.cpu_generator().manual_seed(2**50)
        draws.append(paddle.rand([2]).tolist())
    assert (draws[0], private.cpu_generator().initial_seed()) == (draws[1], 2**50)


def global_store():
    with taken_port(listening=False) as address:
        os.environ.update(PADDLE_MASTER=address, PADDLE_TRAINER_ID="0", PADDLE_TRAINERS_NUM="1")
    paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})
    private.global_store().set("key", "value")
    assert bytes(private.global_store().get("key")) == b"value"


# ---- Layers


def PARAMETERS():
    layer = nn.Linear(2, 2)
    vars(layer)[private.PARAMETERS] = {"weight": "replaced"}
    assert layer.weight == "replaced"


def parameters_of():
    assert list(private.parameters_of(nn.Linear(2, 2))) == ["weight", "bias"]


def sublayers_of():
    inner = nn.Linear(2, 2)
    assert list(dict.values(private.sublayers_of(nn.Sequential(inner)))) == [inner]


def buffers_of():
    layer = nn.Layer()
    private.buffers_of(layer)["count"] = tensor = paddle.ones([2])
    assert layer.count is tensor


def unsaved_buffers_of():
    layer = nn.Layer()
    layer.register_buffer("saved", paddle.ones([2]))
    layer.register_buffer("cache", paddle.ones([2]), persistable=False)
    assert private.unsaved_buffers_of(layer) == {"cache"}


def has_sparse_gradients():
    assert private.has_sparse_gradients(nn.Embedding(2, 2, sparse=True))
    assert not private.has_sparse_gradients(nn.Embedding(2, 2))


def RNN_WEIGHTS():
    layer = nn.LSTM(2, 2)
    assert {*map(id, vars(layer)[private.RNN_WEIGHTS])} == {*map(id, layer.parameters())}


def STATISTICS():
    parameters = private.parameters_of(nn.BatchNorm1D(2))
    assert {key for key, p in parameters.items() if p.stop_gradient} == private.STATISTICS.keys()


# ---- Data loaders


def loader(**options):
    return paddle.io.DataLoader(paddle.io.TensorDataset([paddle.ones([1, 1])]), **options)


def NEXT_BATCH():
    for workers, method in enumerate(private.NEXT_BATCH):
        iterator = iter(loader(num_workers=workers))
        assert type(iterator).__next__ is find(method)
        assert len(list(iterator)) == 1


def PERSISTENT_WORKERS():
    assert vars(loader(num_workers=1, persistent_workers=True))[private.PERSISTENT_WORKERS] is True


# ---- Optimizers and GradScaler


def STEP_METHODS():
    for name in private.STEP_METHODS:
        optimizer = adamw()
        with mock.patch.object(optimizer, name) as method:
            optimizer.step()
        method.assert_called()


def UPDATES():
    common, own = (name.replace(":", ".") for name in private.UPDATES)
    for kind in ("SGD", "Adam", "AdamW", "Lamb", "RMSProp"):
        with mock.patch(common) as update:
            getattr(paddle.optimizer, kind)(0.1, parameters=[weight(backward=True)]).step()
        update.assert_called_once()
    with mock.patch(own) as update:
        paddle.optimizer.LBFGS(parameters=[weight()]).step(float)
    update.assert_called_once()


def parameter_groups_of():
    parameters = [weight()]
    assert private.parameter_groups_of(paddle.optimizer.SGD(1.0, parameters))[0] is parameters[0]
    (group,) = private.parameter_groups_of(paddle.optimizer.SGD(1.0, [{"params": parameters}]))
    assert group["params"][0] is parameters[0]
    assert group["grad_clip"] is None


def learning_rate_of():
    for rate in 0.5, paddle.optimizer.lr.StepDecay(0.5, 1):
        assert private.learning_rate_of(adamw(learning_rate=rate)) == rate


def coefficient_of():
    assert private.coefficient_of(paddle.regularizer.L2Decay(0.5)) == 0.5


def UNSCALE():
    scaler = paddle.amp.GradScaler()
    with mock.patch(private.UNSCALE.replace(":", ".")) as unscale:
        scaler.unscale_(optimizer := adamw())
    unscale.assert_called_once_with(optimizer)


def option_of():
    options = {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.25, "amsgrad": True, "weight_decay": 0.125}
    options |= {"grad_clip": nn.ClipGradByNorm(1), "apply_decay_param_fun": bool}
    optimizer = adamw(**options)
    assert "_lr_ratio" in vars(optimizer)  # It cannot be set on a CPU.
    assert {name: private.option_of(optimizer, name) for name in options} == options
    options = {"momentum": 0.5, "use_nesterov": True, "rescale_grad": 2.0}
    optimizer = paddle.optimizer.Momentum(parameters=[weight()], weight_decay=0.25, **options)
    options |= {"regularization_coeff": 0.25, "beta1": None}
    assert {name: private.option_of(optimizer, name) for name in options} == options


def scaled_step(overflowed):
    """Returns an optimizer after a scaler's step, whose unscaling has had this result."""
    # On a CPU a scaler switches itself off.
    with mock.patch.object(paddle.base.libpaddle.Place, "is_gpu_place", return_value=True):
        scaler, optimizer = paddle.amp.GradScaler(init_loss_scaling=4), adamw()
    unscale = mock.Mock(return_value=overflowed)
    assert private.unscale_with(unscale, scaler, optimizer)
    assert not private.unscale_with(unscale, scaler, optimizer)
    unscale.assert_called_once_with(0.25)
    optimizer.step = mock.Mock()
    scaler.step(optimizer)
    return optimizer


def has_overflowed():
    assert not private.has_overflowed(adamw())
    assert [private.has_overflowed(scaled_step(found)) for found in (False, True)] == [False, True]


def unscale_with():
    (parameter,) = private.parameter_groups_of(scaled_step(False))
    assert parameter.grad.tolist() == [3, 3]  # The scaler has not unscaled it again.
    assert not private.unscale_with(None, paddle.amp.GradScaler(enable=False), adamw())


def drop_state():
    optimizer = adamw()
    optimizer.step()
    assert optimizer.state_dict()
    attributes = set(vars(optimizer))
    private.drop_state(optimizer)
    assert (optimizer.state_dict(), set(vars(optimizer))) == ({}, attributes)


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
