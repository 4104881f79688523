"""The fast path of generation: the model's own layers, around our own attention."""
