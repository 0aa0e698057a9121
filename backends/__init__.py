"""Device backends: they allocate, copy and launch. What the words mean is the engine's business."""
