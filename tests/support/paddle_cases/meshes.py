import copy
import itertools

import numpy
import paddle
import paddle_two_meshes
import pytest
from paddle_model import batch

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
