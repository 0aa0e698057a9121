"""Serves a transformers chat model through OpenAI's API."""

import argparse

import torch
import uvicorn

import gpusample as gs

from .model import Model
from .scheduler import Scheduler
from .server import create_app


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.hub", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="the model's"
    )
    parser.add_argument("--backend", help="the sampler's: cuda, vulkan or cpu (default: the best)")
    parser.add_argument("--host", default="127.0.0.1", help="whoever can reach it may use the hub")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    try:
        device = gs.get_device(options.backend)  # first, since it fails faster than a download
        model = Model(options.model, options.device)
    except (gs.GpuSampleError, OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    with gs.Sampler(model.vocab_size, backend=device) as sampler:
        sampler.warm_up()
        app = create_app(Scheduler(model, sampler))
        # Without a timeout, a paused request would keep the server from ever stopping.
        uvicorn.run(app, host=options.host, port=options.port, timeout_graceful_shutdown=5)


if __name__ == "__main__":
    main()
