"""Fixtures of this project's own go here. The plugin supplies the evidence fixtures wherever it finds qlora.toml."""

collect_ignore = ["qlora-out"]
