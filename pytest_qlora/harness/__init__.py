"""The pytest side: collection, outcomes, fixtures and the recorder."""
