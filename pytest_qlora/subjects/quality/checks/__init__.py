"""The checks on the scores of base and candidate."""
