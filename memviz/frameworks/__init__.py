"""One folder a framework. Each traces a model, applies a plan to it and runs real steps."""
