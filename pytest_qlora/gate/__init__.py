"""The decision and its receipt: deciding, verifying, signing, comparing and promoting."""
