"""Whether a server accepts the adapter, and really serves it."""
