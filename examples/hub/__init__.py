"""An OpenAI-compatible chat server over one `gpusample.Sampler`. Start reading at scheduler.py."""
