"""The job's CPUs, memory and disk reads."""
