"""The checks on the scores of the base and the candidate."""
