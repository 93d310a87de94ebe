#!/bin/bash
# Submit with: sbatch examples/slurm_job.sh train.py [its arguments]
# A Lightning script needs no change; its Trainer should have devices=4 and num_nodes=2.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue

# A requeued job keeps its id, so it continues in the same folder as a new attempt.
run_dir="runs/$SLURM_JOB_ID"
srun trainvitals run -c slurm --dir "$run_dir" -- python "$@"
status=$?
trainvitals report "$run_dir"
exit "$status"
