"""Getting the answers of base and candidate, and pairing their scores."""
