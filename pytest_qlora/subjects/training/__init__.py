"""The health of a training, and resuming it."""
