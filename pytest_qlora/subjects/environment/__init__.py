"""The machine and its libraries."""
