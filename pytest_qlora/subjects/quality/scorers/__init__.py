"""The built-in scorers. A scorer that needs a library imports it on first use."""
