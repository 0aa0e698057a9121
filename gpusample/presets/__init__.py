"""Other programs' settings, one module each. Users reach them as `SamplingParams.from_hf` and its kin."""
