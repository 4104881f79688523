"""Generation: through our fast path, through plain `generate`, or through a server."""
