"""The race of two ranks on one host."""

from collections.abc import Iterator, Sequence

from bench.engines import COMPILED, ENGINES, FLOOR, PEERS
from bench.launch import launch
from bench.report import Goal, print_table
from bench.rounds import Rounds

LEVELS = ("os", "os_g", "p_g_os")
STAGE_2, STAGE_3 = ("fsdp2", "deepspeed"), ("fsdp2_3", "deepspeed_3")
ENTRANTS = {
    "sync": (*LEVELS, "gloo", "kept", "twin", *PEERS, FLOOR),
    "train": ("os_g", "ddp", "ddp_100", "zero", *STAGE_2, *COMPILED, FLOOR),
    "deep": ("os_g", "p_g_os_all", "ddp", "fsdp2_3", FLOOR),
    "demo": ("os_g", "ddp", "zero", "fsdp2"),
}
# By workload: an engine, what it is held against, and the most that it may take of that one's step.
LIMITS: dict[str, list[tuple[str, Sequence[str], float]]] = {
    "sync": [
        ("os_g", PEERS, 0.55),
        ("os_g", STAGE_2, 0.40),
        ("p_g_os", STAGE_3, 0.40),
        ("gloo", PEERS, 0.90),
        ("twin", ["kept"], 1.10),
    ],
    "train": [("os_g", PEERS, 0.88), ("p_g_os_compiled", ["fsdp2_compiled"], 1)],
    "deep": [("os_g", PEERS, 0.85), ("p_g_os_all", STAGE_3, 0.25)],
}


def race(workload: str, engines: Sequence[str], count: int, transport: str, memory: bool) -> Rounds:
    rounds = Rounds(engines, count, lambda engine: launch(engine, workload, transport))
    header, rows = rounds.table(f"`{workload}`" + " over Gloo" * (transport == "gloo"))
    if memory:
        header += ["Peak MiB", "without the launcher"]
        for name, row in rows.items():
            run = launch(name, workload, transport, for_memory=True)
            row += [f"{size >> 20}" for size in (run.peak_bytes, run.peak_bytes_without_launcher)]
    print_table(header, rows.values())
    rounds.check_losses()
    return rounds


def goals(workload: str, rounds: Rounds) -> Iterator[Goal]:
    for engine, others, limit in LIMITS.get(workload, []):
        if rounds.has(engine) and (other := rounds.fastest(others)):
            title = f"`{workload}`: {ENGINES[engine].title} against {ENGINES[other].title}"
            yield Goal(title, rounds.ratios(engine, other), limit)
