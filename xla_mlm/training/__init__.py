"""The Trainer subclass, checkpoints, metrics and the planner."""
