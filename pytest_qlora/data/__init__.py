"""Reading users' files: rows of data, adapters, bases and chat templates."""
