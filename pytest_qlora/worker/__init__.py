"""Code that runs in a worker process. Only this package imports torch."""
