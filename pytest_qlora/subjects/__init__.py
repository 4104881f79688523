"""What the contracts judge, with one folder for each subject. `declarations.py` says how the framework finds them."""
