"""The package that ships, and loading it in a fresh interpreter."""
