"""Running measurements: jobs, the cache, locks, worker processes and the candidate."""
