"""A script that is restarted or resumed ends as an undisturbed one does, or stops and says why."""

import contextlib
import functools
import tempfile
from pathlib import Path

import pytest
import torch

from shardkeep import epochs
from tests.support.kept import assert_same
from tests.support.processes import ROOT, run


def launch(folder, story, *strikes, ranks=2, restarts=5, variables=()):
    script = (ROOT / "tests/support/replayed_script.py", folder, story, *strikes)
    flags = ("-n", ranks, "--grace", 1, "--max-restarts", restarts)
    return run("shardkeep", "run", *flags, *script, prefix=("env", "-C", folder, *variables))


def finals(folder, *arguments, **options):
    result = launch(folder, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return [torch.load(path) for path in sorted(Path(folder).glob("final-*.pt"))]


@functools.cache
def undisturbed(story):
    with tempfile.TemporaryDirectory() as folder:
        return finals(folder, story)


def assert_all_struck(folder, strikes):
    assert len(list(folder.glob("struck-*"))) == len(strikes)


def test_restarts_skip_past_epochs_and_change_no_bit(tmp_path):
    strikes = ("1:step-4", "0:tail-0", "0:head-2", "1:step-14", "0:save-2", "0:end")
    assert_same(finals(tmp_path, "epochs", *strikes), undisturbed("epochs"))
    assert_all_struck(tmp_path, strikes)
    assert (tmp_path / "ended").read_text().split() == ["0", "1", "2", "3"]


def test_so_does_a_resume_from_a_stop_at_any_commit(tmp_path):
    """Without restarts, each kill stops the job, and the workers save its last commit."""
    strikes = ("0:step-10", "0:save-1", "0:head-3")
    for _ in strikes:
        assert launch(tmp_path, "epochs", *strikes, restarts=0).returncode != 0
    assert_all_struck(tmp_path, strikes)
    assert_same(finals(tmp_path, "epochs"), undisturbed("epochs"))
    assert (tmp_path / "ended").read_text().split() == ["0", "1", "2", "3"]


def test_epochs_by_totals_keep_their_files_their_draws_and_their_breaks(tmp_path):
    assert launch(tmp_path, "totals", "0:step-16", restarts=0).returncode != 0
    strikes = ("0:step-16", "1:step-17", "0:second-break")
    assert_same(finals(tmp_path, "totals", *strikes), undisturbed("totals"))
    assert_all_struck(tmp_path, strikes)


def test_a_save_that_a_kill_breaks_off_is_made_again(tmp_path):
    slow = ["SHARDKEEP_INJECT_DELAY=checkpoint=1s"]
    for saved, _ in finals(tmp_path, "slow_save", "1:save", restarts=1, variables=slow):
        assert saved == ["step-00000002"]


def test_a_past_state_dict_stops_the_job_and_the_remedy_works(tmp_path):
    result = launch(tmp_path, "state_dicts", "0:step-5", ranks=1)
    assert result.returncode != 0
    assert "Loop over job.epochs(n)" in result.stderr
    first, second = (torch.load(tmp_path / f"epoch-{epoch}.pt") for epoch in range(2))
    assert not torch.equal(first["0.weight"], second["0.weight"])
    finals(tmp_path, "state_dicts_in_epochs", ranks=1)
    assert_same([torch.load(tmp_path / f"epoch-{e}.pt") for e in range(2)], [first, second])


@pytest.mark.parametrize(
    ("story", "ranks", "cause"),
    [
        ("gradients_never_cleared", 1, 'needs the gradient of "0.weight"'),
        ("large_teacher", 2, "has copied the model before its loop"),
    ],
)
def test_what_cannot_be_restored_stops_the_job(tmp_path, story, ranks, cause):
    result = launch(tmp_path, story, f"{ranks - 1}:step-2", ranks=ranks)
    assert result.returncode != 0
    assert cause in result.stderr


def test_a_large_model_that_is_built_alike_goes_on(tmp_path):
    """The script compares its own copy with the first rank's."""
    finals(tmp_path, "large_teacher_seeded_alike", "1:step-2")
    assert (tmp_path / "struck-step-2").exists()


class SkipsEpochOne:
    """Stands for a replay that finds out in epoch 0 that the job is in epoch 2."""

    def __init__(self):
        self.breaks = []
        epochs.follow(self)

    def begin_epochs(self, loop):
        self.loop = loop
        return 0

    def end_epoch(self, epoch):
        return max(epoch + 1, 2)

    def end_epochs(self, by_break):
        self.breaks.append(by_break)


def through_a_generator(items):
    for item in items:  # noqa: UP028 - a progress bar does this.
        yield item


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [iter, through_a_generator])
def test_the_rest_of_a_past_epoch_is_skipped_once_its_blocks_have_ended(wrap):
    progress, seen = SkipsEpochOne(), []
    for epoch in wrap(epochs.epochs(9)):
        with torch.no_grad():
            if epoch == 0:
                progress.loop.skip_rest()
            seen.append(f"block {epoch}")
        seen.append(f"tail {epoch}")
        if epoch == 3:
            break
    assert seen == ["block 0", "block 2", "tail 2", "block 3", "tail 3"]
    assert torch.is_grad_enabled()
    with contextlib.suppress(ZeroDivisionError):
        for epoch in wrap(epochs.epochs(9)):
            seen.append(1 / epoch)
    assert progress.breaks == [True, False]
