"""The parts of `data/reader.py`: files become records, and records become rows."""
