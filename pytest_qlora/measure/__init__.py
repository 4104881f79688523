"""What each measurement depends on; the cache, locks and worker processes."""
