#!/bin/bash
# An elastic job under SLURM:  sbatch examples/slurm.sh --hf-model NAME --data-path FILE --train-iters N [FLAGS]
#
# Five minutes before the time limit it saves and goes back into the queue, and it may get another number of nodes
# each time. It also outlives any node but the first. Submit it from a folder that all nodes share.
#SBATCH --job-name=anyshard
#SBATCH --nodes=2-8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -u

run=${RUN_DIR:-runs/$SLURM_JOB_ID} # A requeued job keeps its id.
mkdir -p "$run"
scontrol show hostnames "$SLURM_JOB_NODELIST" >"$run/machines"

srun --kill-on-bad-exit=0 --wait=0 --no-kill \
    anyshard launch --machine-list "$run/machines" --no-ssh \
    --rdzv-endpoint "$(head -n 1 "$run/machines"):$((20000 + SLURM_JOB_ID % 10000))" \
    -- train --save "$run/checkpoints" --save-interval 200 --keep-last 2 --metrics-file "$run/metrics.jsonl" "$@" &
step=$!

out_of_time=false
trap 'out_of_time=true; kill -USR1 $step' USR1
trap : TERM # On preemption SLURM signals the tasks itself, and requeues the job.

# A trapped signal ends `wait` early.
while
    wait $step
    status=$?
    kill -0 $step 2>/dev/null
do :; done

# After a lost node srun fails even though the others have saved, so its status does not decide this.
if $out_of_time; then
    scontrol requeue "$SLURM_JOB_ID"
    exit
fi
exit $status
