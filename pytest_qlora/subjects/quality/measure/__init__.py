"""Collects the answers of the base and the candidate, and pairs their scores row by row."""
