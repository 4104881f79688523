"""Receipts as people read them."""
