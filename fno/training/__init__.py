"""The training loop, its defaults and its checkpoints."""
