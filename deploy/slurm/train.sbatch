#!/bin/bash
# Submit it as: sbatch [OPTIONS] train.sbatch [FLAGS OF RUN] SCRIPT [ARGUMENTS]
#SBATCH --nodes=2 --ntasks-per-node=1 --exclusive --mem=0
#SBATCH --no-kill --requeue --open-mode=append
#SBATCH --signal=TERM@300

export SHARDKEEP_COORDINATOR=${SHARDKEEP_COORDINATOR:-login0:7470}
export SHARDKEEP_TOKEN_FILE=${SHARDKEEP_TOKEN_FILE:-$HOME/.shardkeep-token}
export SHARDKEEP_CHECKPOINT_DIR=${SHARDKEEP_CHECKPOINT_DIR:-$PWD/checkpoints-$SLURM_JOB_ID}

output=$(mktemp)
trap 'rm -f "$output"' EXIT

# srun inherits neither --no-kill nor the processors of its allocation.
srun --no-kill --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    shardkeep run --nnodes "$SLURM_NNODES" --job "$SLURM_JOB_ID@$USER" --run-id "$SLURM_JOB_ID" "$@" \
    2>&1 | (trap '' TERM && tee "$output")
code=${PIPESTATUS[0]}

# If the signal before the time limit has made the job save, it goes on in another allocation.
if ((code == 143)) && grep -q 'steps is saved in' "$output"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
