"""`python -m benchmarks.recovery`: `finetune` on coarse, noisy and gappy frames, beside the solver alone."""
