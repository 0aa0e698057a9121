"""What stands behind a `Sampler`: its sequences' entries, and an engine that runs calls on them."""
