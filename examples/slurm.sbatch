#!/usr/bin/env bash
# A job that survives pre-emption and its time limit. This script has not been run on Slurm.
#
#     sbatch examples/slurm.sbatch --data-dir /path/to/cifar --epochs 100
#
# Submit it from a folder that all nodes share. A requeued job keeps its id, and so finds its
# folder under runs/ again.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m kfac_train.cifar --checkpoint-steps 500 "$@" &
job=$!

# torchrun passes SIGTERM on to its workers, which save. SIGUSR1 would just kill it.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$job"
