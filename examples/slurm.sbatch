#!/usr/bin/env bash
# A job that survives pre-emption and its time limit. This script has not been run on Slurm.
#
#     sbatch examples/slurm.sbatch --data-dir /path/to/cifar --epochs 100
#
# Submit it from a folder that all nodes share. A requeued job keeps its id, and so finds its
# folder under runs/ again. Each task of a job array has an id, and a folder, of its own.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

# The last task of an array has the array's own id, which alone would name all of its tasks.
this_job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then
    this_job=${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}
fi
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))  # Two jobs may share a node.

# torchrun would otherwise kill a worker that is still saving after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=270
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:$port" --rdzv-id "$SLURM_JOB_ID" \
    -m kfac_train.cifar --checkpoint-steps 500 "$@" &
step=$!

# torchrun passes SIGTERM on to its workers, which save. SIGUSR1 would just kill it.
trap 'scancel --signal=TERM "$this_job"; wait "$step"; scontrol requeue "$this_job"' USR1
wait "$step"
