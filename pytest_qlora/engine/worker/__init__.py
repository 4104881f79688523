"""The part of generation that runs in a worker process."""
