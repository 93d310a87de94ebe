#!/bin/bash
# Submit with: sbatch examples/slurm_job.sh train.py [its arguments]
# The script needs no change. A Lightning Trainer should have devices=4 and num_nodes=2.
# On USR1, Lightning saves and requeues. Remove --signal for a script that does not handle it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The id that squeue shows. A requeued job keeps it, and so continues in the same folder.
job=$SLURM_JOB_ID
if [ -n "$SLURM_ARRAY_TASK_ID" ]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

# A cancel, a time-out and a requeue send SIGTERM. This script outlives it, to print the report.
trap : TERM

# From Slurm 22.05 on, srun may not inherit --cpus-per-task.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  trainvitals run -c slurm --dir "runs/$job" -- python "$@"
status=$?
trainvitals report "runs/$job"
exit "$status"
