"""Measured memory: the ledger, the loaded base, the shapes of batches, and paging."""
