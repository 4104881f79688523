"""Merging the adapter into its base."""
