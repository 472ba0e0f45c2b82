"""Writes text with the live weights of gpt.py, from a process of its own.

    shardkeep run -n 2 examples/gpt.py
    python examples/gpt_watch.py --coordinator HOST:PORT    # `run` has printed that address.

Give it the same --text, --context, --layers and --width as the job.
"""

import argparse
import contextlib
from pathlib import Path

from gpt import positive, read_text
from gpt_model import GPT, generate

import shardkeep.torch as sk


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes text with the live weights of gpt.py.")
    add = parser.add_argument
    add("--coordinator", help="HOST:PORT of the job's coordinator")
    add("--job", help="the job's name, if the coordinator runs several")
    add("--every", type=positive, default=100, metavar="STEPS")
    add("--text", type=Path)
    add("--context", type=positive, default=32)
    add("--layers", type=positive, default=2)
    add("--width", type=positive, default=384)
    arguments = parser.parse_args()

    alphabet = sorted(set(read_text(arguments.text, arguments.context)))
    model = GPT(len(alphabet), arguments.context, arguments.layers, arguments.width)
    with (
        sk.subscribe(arguments.coordinator, arguments.job) as feed,
        contextlib.suppress(sk.JobEnded),
    ):
        steps = feed.pull(model)
        while True:
            sample = "".join(alphabet[code] for code in generate(model, [0], 70, temperature=0.7))
            print(f"step {steps}: {sample!r}", flush=True)
            steps = feed.pull(model, min_steps=steps + arguments.every)


if __name__ == "__main__":
    main()
