"""Code that runs in a worker process, where torch may be imported: loading a model, and training it."""
