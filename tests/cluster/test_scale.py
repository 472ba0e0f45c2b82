"""The benchmark's simulated workers, in a crowd that is small enough for a test."""

from bench.scale import run_swarm


def test_a_crowd_forms_a_group_votes_and_outlives_a_loss():
    # The swarm fails unless all agree on the plan, and then on a layout in which each has a twin.
    phases = {"form", "keep", "reform", "vote", "one_level"}
    assert set(run_swarm(100)) == {*phases, "coordinator_cpu", "swarm_cpu"}
