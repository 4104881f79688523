"""An adapter's files, judged without loading its base."""
