"""Runs `gpusample serve` as a child process, on a free port of the loopback address."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import openai

ROOT = Path(__file__).parents[2]
KEY = "the-right-key"


@contextlib.contextmanager
def serving(model, *options, package_folder=ROOT):
    """Gives the `process`, an openai `client`, and the `log` of what it has printed."""
    command = [sys.executable, "-m", "gpusample", "serve", model, "--port", "0", "--api-key", KEY]
    command += ["--backend", "cpu", "--set", "n_threads=1", "--set", "n_threads_batch=1", *options]
    environment = os.environ | {"PYTHONPATH": str(package_folder)}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as file:
        log = Path(file.name)
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            direct = openai.DefaultHttpxClient(trust_env=False)  # through no proxy
            options = {"api_key": KEY, "max_retries": 0, "timeout": 120, "http_client": direct}
            with openai.OpenAI(base_url=url[0], **options) as client:
                yield SimpleNamespace(process=process, client=client, log=log)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            finally:
                process.kill()
