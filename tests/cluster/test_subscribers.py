"""This process subscribes to jobs, and compares what it gets with the trainers' own state."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import Cluster
from tests.support.kept import KeptJob
from tests.support.optimizers import Counting
from tests.support.processes import DEADLINE, daemon, run
from tests.support.runs import assert_identical, sample

_RUN = {}


def network(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "convolution": nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
            "tokens": nn.Embedding(900, 64),
            "head": nn.Linear(64, 900),
        }
    ).to(dtype)
    model.head.weight = model.tokens.weight
    model.codes = nn.Parameter(torch.arange(300), requires_grad=False)
    model.nothing = nn.Parameter(torch.empty(0, 3), requires_grad=False)
    return model


def begin(job, name, level="os_g", dtype=torch.float32, rate=1e-2, several=False):
    model = network(dtype)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizers = [torch.optim.AdamW(trained[several:], rate)]
    optimizers += [Counting(trained[:1], rate)] if several else []
    sk.group_sharded_parallel(
        model, optimizers, level, name=name, segment_size=50, buffer_max_size=2**14
    )
    _RUN[name] = model, optimizers


def step(job, name, only=slice(None), clamp=False):
    """Returns the state that the step has committed."""
    model, optimizers = _RUN[name]
    if only.start is None:
        for optimizer in optimizers:
            optimizer.zero_grad()
        key = job.rank, optimizers[0].committed_steps
        trained = (p for p in model.parameters() if p.requires_grad)
        sum((p * sample(*key, shape=p.shape)).sum() for p in trained).backward()
    for optimizer in optimizers[only]:
        optimizer.step()
    committed = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.no_grad():
        for parameter in model.parameters() if clamp else ():
            parameter.clamp_(-1, 1)
    return committed


def replace_bias(job, name):
    model, optimizers = _RUN[name]
    model.extra = nn.Parameter(torch.ones(70))
    optimizers[0].add_param_group({"params": [model.extra]})


def name_of(job):
    return job.name, job.coordinator


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3) as running:
        yield running


@contextlib.contextmanager
def subscribed(cluster, name, **options):
    cluster.run(begin, name=name, **options)
    job, coordinator = cluster.run(name_of)[0]
    with sk.subscribe(coordinator, job, model=name, timeout=DEADLINE) as feed:
        yield feed


def test_later_pulls_bring_only_what_has_changed(cluster, level):
    options = {"level": level, "dtype": torch.bfloat16, "rate": 1e-6}
    with subscribed(cluster, level, **options) as feed:
        model = network(torch.bfloat16)
        nn.init.zeros_(model.tokens.weight)
        assert feed.pull(model) == 0
        assert_identical(model.state_dict(), network(torch.bfloat16).state_dict())
        first = feed.bytes_received
        for steps in (1, 2, 5):
            while feed.steps < steps:
                expected = cluster.run(step, name=level)[0]
                feed.steps += 1
            before = feed.bytes_received
            assert feed.pull(model) == steps
            assert_identical(model.state_dict(), expected)
            assert 0 < feed.bytes_received - before < first / 10
        assert_identical(dict(feed.tensors()), expected)

        model.tokens.weight.data[5] += 1  # Merging an adapter does this.
        wider = network().to(memory_format=torch.contiguous_format)
        for target in (model, wider):
            feed.pull(target)
            assert_identical(target.state_dict(), network_with(expected, target).state_dict())
        wider.tokens.weight.data[[0, 1]] = wider.tokens.weight.data[[1, 0]]
        feed.pull(wider)
        assert_identical(wider.state_dict(), network_with(expected, wider).state_dict())
        metrics = cluster.metrics(0)
        assert metrics["shardkeep_readers"] == 1
        assert metrics["shardkeep_reader_sent_bytes_total"] > 0
    metrics = cluster.metrics(0)
    assert metrics["shardkeep_readers"] == metrics["shardkeep_reader_memory_bytes"] == 0


def network_with(state, like):
    model = network(like.tokens.weight.dtype)
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_plain_loop_shows_only_whole_steps_and_trains_as_without_a_reader(cluster, dtype):
    name, options = f"read {dtype}", {"several": True, "dtype": dtype}
    cluster.run(begin, name="unread", **options)
    with subscribed(cluster, name, **options) as feed, ThreadPoolExecutor() as pool:
        feed.pull(model := network(dtype))
        for steps in (1, 2, 3):
            cluster.run(step, name=name, only=slice(None, 1))
            pulled = pool.submit(feed.pull, model)
            committed = cluster.run(step, name=name, only=slice(1, None), clamp=True)[0]
            assert pulled.result() == steps
            assert_identical(model.state_dict(), committed)
            assert_identical(committed, cluster.run(step, name="unread", clamp=True)[0])


def test_a_feed_follows_a_model_that_changes(cluster):
    cluster.run(begin, name="changed unread")
    with subscribed(cluster, "changed") as feed:
        feed.pull(model := network())
        for name in ("changed unread", "changed"):
            cluster.run(step, name=name, clamp=True)
            cluster.run(replace_bias, name=name)
            _RUN[name] = cluster.run(step, name=name)[0]
        assert_identical(_RUN["changed"], _RUN["changed unread"])
        with pytest.raises(sk.UsageError, match='has "extra", and this one does not'):
            feed.pull(model, min_steps=2)
        model.extra = nn.Parameter(torch.zeros(70))
        feed.pull(model)
        assert_identical(model.state_dict(), _RUN["changed"])


def test_mistakes_are_named_and_change_nothing(cluster):
    with subscribed(cluster, "strict") as feed:
        model = network()
        model.register_buffer("mask", torch.ones(2))
        nn.init.zeros_(model.head.bias)
        with pytest.raises(sk.UsageError, match=r'not publish "mask".*loop over steps'):
            feed.pull(model)
        assert not model.head.bias.any()
        assert feed.pull(model, strict=False) == 0
        model.head.bias = nn.Parameter(torch.zeros(3))
        with pytest.raises(sk.UsageError, match=r"shape \[900\] in the job, and \[3\] here"):
            feed.pull(model, strict=False)
        with pytest.raises(sk.UsageError, match="has none of them"):
            feed.pull(nn.Linear(2, 2), strict=False)
    with pytest.raises(sk.UsageError, match="is closed"):
        feed.pull(network())
    with pytest.raises(sk.UsageError, match=r'no model "other", but only .*"strict"'):
        sk.subscribe(cluster.coordinator, model="other", timeout=0.5).pull(network())
    with pytest.raises(sk.ShardkeepError, match="has not completed 9 steps"):
        sk.subscribe(cluster.coordinator, model="strict", timeout=2.5).pull(network(), min_steps=9)


def begin_untied(job):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    _RUN["untied"] = sk.group_sharded_parallel(
        model, torch.optim.AdamW(model.parameters()), "os", name="untied"
    )


def test_a_model_that_is_tied_only_here_is_refused(cluster):
    cluster.run(begin_untied)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with pytest.raises(sk.UsageError, match=r'"0.weight" and "1.weight" are tied here'):
        sk.subscribe(cluster.coordinator, model="untied").pull(model)


def test_a_live_job_is_exported(cluster, tmp_path):
    cluster.run(begin, name="exported", level="p_g_os")
    expected = cluster.run(step, name="exported")[0]
    target = "--coordinator", cluster.coordinator, "--model", "exported"
    (tmp_path / "model.safetensors.index.json").write_text("{}")  # An earlier export has left it.
    done = run("shardkeep", "checkpoint", "export", "--live", *target, tmp_path)
    assert not (tmp_path / "model.safetensors.index.json").exists()
    assert "wrote step 1" in done.stdout, done.stderr
    assert_identical(safetensors.torch.load_file(tmp_path / "model.safetensors"), expected)


def test_a_read_only_token_reads_its_job_and_nothing_else(tmp_path):
    secret, token = tmp_path / "secret", tmp_path / "token"
    run("shardkeep", "token", "-o", secret)
    run("shardkeep", "token", "--token-file", secret, "--job", "a", "--read-only", "-o", token)
    listening = "--listen", "127.0.0.1:0", "--state", tmp_path / "state", "--token-file", secret
    with daemon("shardkeep-coordinator", *listening) as coordinator:
        target = "--coordinator", coordinator.address, "--job", "a", "--token-file"
        with Cluster(2, *target, secret) as cluster:
            cluster.run(begin, name="a", level="p_g_os")
            expected = cluster.run(step, name="a")[0]
            feed = sk.subscribe(coordinator.address, token_file=token)
            assert_identical(dict(feed.tensors()), expected)
            for command in (["status"], ["top"], ["drain", 0]):
                assert "is read-only" in run("shardkeep", *command, *target, token).stderr
            with pytest.raises(sk.ShardkeepError, match="not for that job"):
                sk.subscribe(coordinator.address, "b", token_file=token)
            assert cluster.finish() == [0]
        with pytest.raises(sk.JobEnded):
            feed.pull(network())


def kept_network(options):
    own = [] if "--any-size" in options else [nn.BatchNorm1d(31), nn.Dropout()]
    return nn.Sequential(nn.Linear(12, 31), *own, nn.Tanh(), nn.Linear(31, 17), nn.Linear(17, 12))


@pytest.mark.parametrize(
    "options", [("--clamp",), ("--any-size", "--level", "p_g_os", "--two-optimizers")]
)
def test_every_pull_under_kills_and_resizes_is_a_committed_step(tmp_path, options):
    pulls, arrived = [], threading.Condition()

    def read(coordinator):
        model = kept_network(options)
        with sk.subscribe(coordinator, timeout=DEADLINE) as feed:
            while feed.steps != 99:
                feed.pull(model, min_steps=(feed.steps or 0) + len(pulls) % 2)
                with arrived:
                    pulls.append(
                        (feed.steps, {k: v.clone() for k, v in model.state_dict().items()})
                    )
                    arrived.notify()

    holds = 20, 40, 60, 80, 99
    script = *options, "--record", "--steps", 100, "--hold-at", *holds
    with ThreadPoolExecutor() as pool, KeptJob(tmp_path, *script, flags=("--replicas", 1)) as job:
        job.launch(2).await_step(1)
        reader = pool.submit(read, job.coordinator)
        for hold in holds:
            with arrived:
                is_there = lambda: reader.done() or (pulls and pulls[-1][0] == hold)  # noqa: B023, E731
                assert arrived.wait_for(is_there, DEADLINE), job.output
            if hold in (20, 40):
                job.strike("trainer" if hold == 20 else "worker", hold // 40)
            elif hold == 60 and "--any-size" in options:
                job.add_node(1)
                job.await_state(2, "joining")
            elif hold == 80 and "--any-size" in options:
                pool.submit(job.command, "drain", 0)
                job.await_state(0, "leaving")
            job.release(hold)
        reader.result()
        assert set(job.finish()) == {0}, job.output
    assert len({steps for steps, _ in pulls}) > len(holds)
    for steps, state in pulls:
        assert_identical(state, torch.load(tmp_path / f"after-{steps}.pt"))


def on_a_mesh(job):
    torch.manual_seed(0)
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
    model, wholes = nn.ParameterDict(), {}
    for name, spread in {
        "rows": sk.Shard(0),
        "columns": sk.Shard(1),
        "same": sk.Replicate(),
    }.items():
        wholes[name] = torch.randn(9, 7)
        model[name] = nn.Parameter(sk.shard_tensor(wholes[name].clone(), mesh["mp"], [spread]))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    sk.group_sharded_parallel(model, optimizer, "os_g", group=mesh["dp"], name="mesh")
    _RUN["mesh"] = model, optimizer
    return wholes


def lower_last_element(job):
    model, optimizer = _RUN["mesh"]
    sum(p.full_tensor()[-1, -1] for p in model.values()).backward()
    optimizer.step()


def test_tensors_on_a_mesh_come_whole(mesh_cluster):
    expected = mesh_cluster.run(on_a_mesh)[0]
    model = nn.ParameterDict({name: torch.zeros(9, 7) for name in expected})
    with sk.subscribe(mesh_cluster.coordinator, model="mesh", timeout=DEADLINE) as feed:
        feed.pull(model)
        assert_identical(model.state_dict(), expected)
        mesh_cluster.run(lower_last_element)
        for tensor in expected.values():
            tensor[-1, -1] -= 1
        assert feed.pull(model) == 1
        assert_identical(model.state_dict(), expected)
