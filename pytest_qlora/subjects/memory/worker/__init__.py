"""The jobs that measure memory. They run in a worker process."""
