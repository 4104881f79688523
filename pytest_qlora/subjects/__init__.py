"""What the contracts are about, one folder for each subject."""
