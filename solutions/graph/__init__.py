"""`fuse`: traces a model, and cuts its graph into chains that run inside our convolutions."""
