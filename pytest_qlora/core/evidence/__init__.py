"""What measurements find. Frozen, JSON-serializable, and free of absolute paths."""
