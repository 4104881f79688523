"""The data types and small helpers that every other layer shares."""
