"""Code that reads an adapter in a worker process. Import nothing here: `standalone` must run before PEFT loads."""
