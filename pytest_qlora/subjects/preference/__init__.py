"""Whether a judge model, or people, prefer the candidate to its base."""
