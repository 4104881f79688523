"""The decision and its receipt."""
