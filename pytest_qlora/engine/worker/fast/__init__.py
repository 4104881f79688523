"""The fast path of generation, which runs the model's own layers with this package's attention and cache."""
