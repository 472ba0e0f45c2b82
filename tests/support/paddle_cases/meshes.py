import copy
import itertools

import numpy
import paddle
import paddle_two_meshes
import pytest
from paddle import nn
from paddle_model import CLASSES, WIDTH, batch, mlp

import shardkeep.paddle as sk


def everywhere(tensor):
    return sk.local(sk.reshard(tensor.detach(), sk.ProcessMesh([0, 1, 2, 3]))).numpy()


def assert_all_close(spread, plain):
    for ours, theirs in zip(spread, plain, strict=True):
        numpy.testing.assert_allclose(everywhere(ours), theirs.numpy(), 1e-4, 1e-6)


def two_meshes(job):
    first, second = sk.ProcessMesh([0, 1], ["x"]), sk.ProcessMesh([2, 3], ["x"])
    original = paddle_two_meshes.TwoMeshes(first, second)
    original.w0.note = "kept"
    model = copy.deepcopy(original)
    assert model.w0.note == "kept"
    assert isinstance(model.w0, paddle.base.framework.EagerParamBase)
    weights = [paddle.create_parameter(p.shape, "float32") for p in model.parameters()]
    for weight, parameter in zip(weights, original.parameters(), strict=True):
        weight.set_value(everywhere(parameter))

    def plain(x):
        return x @ weights[0] @ weights[1]

    scores = model(batch(0)[0]), plain(batch(0)[0])
    for each in scores:
        each.square().mean().backward()
    assert_all_close(
        [scores[0], model.w0.grad, model.w1.grad], [scores[1], *(w.grad for w in weights)]
    )
    paddle_two_meshes.train(model, model.parameters(), 4)
    paddle_two_meshes.train(plain, weights, 4)
    assert_all_close(model.parameters(), weights)
    assert not numpy.allclose(everywhere(original.w1), weights[1].numpy())


def every_pair(job):
    line, square = sk.ProcessMesh([3, 1, 2]), sk.ProcessMesh([[0, 1], [2, 3]])
    places = [(line, [p]) for p in (sk.Shard(0), sk.Replicate(), sk.Partial())]
    places += [(square, [sk.Shard(1), sk.Partial()]), (square, [sk.Shard(1), sk.Shard(0)])]
    values = numpy.arange(70, dtype="float32").reshape(10, 7)
    for source, target in itertools.product(places, repeat=2):
        moved = sk.reshard(sk.shard_tensor(values, *source), *target)
        numpy.testing.assert_array_equal(everywhere(moved), values)
    rows = sk.local(sk.shard_tensor(paddle.arange(10), line, [sk.Shard(0)])).tolist()
    assert rows == [[], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3]][job.rank]
    with pytest.raises(sk.UsageError, match="out of range"):
        sk.shard_tensor(values, square, [sk.Shard(2 if job.rank == 1 else 0)])


class Chain(nn.Layer):
    """Has two matrices and a bias. `places` has a mesh and placements for each, or is None."""

    def __init__(self, places=None):
        super().__init__()
        paddle.seed(0)
        self.places = places
        shapes = {"w0": [WIDTH, 30], "w1": [30, CLASSES], "bias": [CLASSES]}
        for number, (name, shape) in enumerate(shapes.items()):
            whole = self.create_parameter(shape)
            setattr(self, name, sk.shard_tensor(whole, *places[number]) if places else whole)

    def forward(self, x):
        hidden = paddle.matmul(x, self.w0)
        if self.places:
            hidden = sk.reshard(hidden, self.places[1][0])
        scores = paddle.matmul(hidden, self.w1)
        if self.places:
            scores = sk.reshard(scores, self.places[1][0])
        return scores + self.bias


def chain_on(layout):
    """Returns the places of a Chain's parameters, and the group to wrap it with."""
    if layout == "two meshes":
        first, second = sk.ProcessMesh([0, 1], ["x"]), sk.ProcessMesh([2, 3], ["x"])
        return [(first, [sk.Shard(0)]), (second, [sk.Shard(0)]), (second, [sk.Replicate()])], None
    mesh, along_mp = sk.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"]), [sk.Shard(1), sk.Shard(0)]
    if layout == "one mesh":
        return [(mesh, [sk.Replicate(), own]) for own in (*along_mp, sk.Replicate())], None
    return [(mesh["mp"], [own]) for own in (*along_mp, sk.Replicate())], mesh["dp"]


def chain_and_optimizer(places=None, level=None, group=None, clip=nn.ClipGradByGlobalNorm):
    with paddle.utils.unique_name.guard():
        model = Chain(places)
    optimizer = paddle.optimizer.AdamW(
        0.01, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip(0.05)
    )
    if level:
        sk.group_sharded_parallel(model, optimizer, level, group=group)
    return model, optimizer


def train_chain(model, optimizer, steps, whole=numpy.array, share=lambda step: batch(step)[0]):
    """Returns the gradients and norms that the loop has seen, and then the weights."""
    seen = []
    for step in steps:
        model(share(step)).square().mean().backward()
        if step % 2:
            seen += [whole(parameter.grad) for parameter in model.parameters()]
            with paddle.no_grad():
                model.w1.grad.scale_(0.5)
            model.bias.grad = model.bias.grad * 2
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.4).numpy())
        optimizer.step()
        optimizer.clear_grad()
    return seen + [whole(parameter) for parameter in model.parameters()]


def assert_lists_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        numpy.testing.assert_allclose(ours, theirs, 1e-4, 2e-6)


def sharded_on_meshes(job, layout, level, folder):
    places, group = chain_on(layout)

    def share(step):
        inputs, _ = batch(step)
        if layout == "one mesh":
            return sk.shard_tensor(inputs, places[0][0], [sk.Shard(0), sk.Replicate()])
        return inputs[job.batch_indices(step, len(inputs), global_batch=len(inputs))]

    def whole(tensor):
        if group is None:
            return everywhere(tensor)
        return sk.local(sk.reshard(tensor.detach(), places[0][0])).numpy()

    for clip in (nn.ClipGradByNorm, nn.ClipGradByGlobalNorm):
        ours = chain_and_optimizer(places, level, group, clip)
        plain = chain_and_optimizer(clip=clip)
        with paddle.utils.unique_name.guard():  # The moments are named at the first step.
            expected = train_chain(*plain, range(4))
        assert_lists_close(train_chain(*ours, range(4), whole, share), expected)
    state, moments = ours[1].state_dict(), plain[1].state_dict()
    assert state.keys() == moments.keys()
    names = [name for name in moments if "moment" in name]
    assert_lists_close([whole(state[name]) for name in names], [moments[name] for name in names])
    sk.save(folder, ours[1]).result()

    expected = train_chain(*plain, [4, 5])
    copied = chain_and_optimizer(places, level, group)
    copied[0].set_state_dict(ours[0].state_dict())
    copied[1].set_state_dict(state)
    assert_lists_close(train_chain(*copied, [4, 5], whole, share), expected)
    loaded = chain_and_optimizer(places, level, group)
    assert sk.load(folder, loaded[1]) == 4
    assert_lists_close(train_chain(*loaded, [4, 5], whole, share), expected)
    off_meshes = chain_and_optimizer(None, level)
    assert sk.load(folder, off_meshes[1]) == 4
    assert_lists_close(train_chain(*off_meshes, [4, 5]), expected)


def plain_inputs_that_differ(job):
    model, optimizer = chain_and_optimizer(chain_on("one mesh")[0], "os_g")
    train_chain(model, optimizer, [0], everywhere)
    with pytest.raises(sk.UsageError, match="the model's plain inputs"):
        train_chain(model, optimizer, [2], everywhere, lambda _: batch(job.rank // 2)[0])


def refusals(job):
    model = Chain(chain_on("two meshes")[0])

    def refused(text, optimizer, level="os_g", **options):
        with pytest.raises(sk.UsageError, match=text):
            sk.group_sharded_parallel(model, optimizer, level, **options)

    optimizers = [paddle.optimizer.SGD(0.1, [parameter]) for parameter in model.parameters()]
    refused('Use the level "os"', optimizers[0], "p_g_os")
    refused("one optimizer", optimizers)
    refused("Leave broadcast overlap off", optimizers[0], broadcast_overlap=True)
    model.extra = mlp()
    refused('"extra.0.weight" is on no mesh', optimizers[0])
    del model.extra
    sk.group_sharded_parallel(model, optimizers[0], "os")
    with pytest.raises(sk.UsageError, match="only the 2-norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type=1)
    with pytest.raises(sk.UsageError, match="by its full name"):
        nn.utils.clip_grad_norm_.__wrapped__(model.parameters(), 1)
    with pytest.raises(sk.UsageError, match="only a part of the model"):
        sk.save_group_sharded_model(model, "unused")
