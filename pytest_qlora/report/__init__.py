"""Showing a receipt to people: the terminal summary, the HTML page, Markdown and CSV."""
