#!/bin/bash
# One rank for each task. Submit it with the script and its arguments:
#
#     sbatch train.sbatch train.py --steps 1000
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --no-kill
set -euo pipefail

# The job's secret. srun passes it to every task.
AIOCOMM_TOKEN=$(python -c "import secrets; print(secrets.token_hex(16))")
export AIOCOMM_TOKEN
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# Whatever the site's defaults, the other tasks go on when one dies (--kill-on-bad-exit=0, --wait=0)
# or a node fails (--no-kill). They can then call recover().
srun --kill-on-bad-exit=0 --wait=0 --no-kill --cpus-per-task="$SLURM_CPUS_PER_TASK" --label python "$@"
