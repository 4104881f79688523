"""The built-in scorers. Each imports its library when it is first used."""
