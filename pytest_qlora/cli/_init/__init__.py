"""What `qlora init` writes. Everything is worked out in memory first, so a refusal leaves nothing behind."""
