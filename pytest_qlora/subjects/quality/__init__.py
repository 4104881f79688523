"""What the candidate answers: task gain, regression and habits."""
