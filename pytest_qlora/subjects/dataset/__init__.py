"""The training rows, and the label masks that the trainer gives them."""
