"""Kills one of two ranks under `steps()`, and compares the result with an undisturbed job's.

python -m tests.gpu.kill_check FOLDER_OF_shardkeep DEVICE LEVEL
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

KILL_AT, NEVER = 5, -1
DEADLINE = float(os.environ.get("GPU_CHECK_SECONDS", 300))


def run_job(programs, device, level, kill_at):
    """Returns what each rank has saved, and the time of the kill if there was one."""
    # A GPU gets the default flags. A rehearsal asks for what those are on a GPU without MPS.
    flags = [] if device == "cuda" else ["--mode=embedded", "--replicas=1"]
    launcher = [Path(programs, "shardkeep"), "run", "-n2", f"--device={device}", *flags]
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": first_card, "SHARDKEEP_SHARE_GPU": "1"}
    with tempfile.TemporaryDirectory() as folder:
        trainer = [sys.executable, Path(__file__).with_name("kill_trainer.py"), folder, level]
        command = [*launcher, *trainer, str(kill_at)]
        subprocess.run(command, env=variables, timeout=DEADLINE, check=True)
        mark = Path(folder, "killed")
        saved = [torch.load(Path(folder, f"{rank}.pt")) for rank in range(2)]
        return saved, float(mark.read_text()) if mark.exists() else None


def main(programs, device, level):
    print("First comes the job without a kill.", flush=True)
    (calm, _), _ = run_job(programs, device, level, NEVER)
    print(f"Now rank 1 is killed in step {KILL_AT}.", flush=True)
    (survivor, restarted), killed_at = run_job(programs, device, level, KILL_AT)

    assert killed_at is not None, "no rank was killed"
    resumed = min(restarted["ends"])
    assert resumed == KILL_AT, f"the restarted rank began with step {resumed}"
    # A sum of two terms has the same bits in any order, so even NCCL's result must be exact.
    for rank in (survivor, restarted):
        torch.testing.assert_close(rank["state"], calm["state"], rtol=0, atol=0)
    print(
        f"finding: the step was done {restarted['ends'][KILL_AT] - killed_at:.1f} s after the "
        "kill, and the weights and the optimizer's state ended with the undisturbed bits"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
