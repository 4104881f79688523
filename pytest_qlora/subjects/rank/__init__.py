"""Whether the LoRA rank is worth its memory."""
