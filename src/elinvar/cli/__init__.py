"""Commands and flags, and nothing else."""
