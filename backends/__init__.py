"""Device backends: they allocate, copy and launch, and know nothing about sampling."""
