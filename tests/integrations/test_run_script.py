"""`scripts/run`, in a checkout whose set-up and command only print their arguments."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


@pytest.mark.parametrize(
    ("line", "extras"),
    [
        ("", ""),
        ("sample serve", ""),
        ("generate Hi", "transformers"),
        ("explain Hi", "transformers"),
        ("explain Hi --plot step.png", "transformers plot"),
        ("explain --plot=step.png --config=a.YML", "transformers plot yaml"),
        ("serve model.gguf", "serve"),
        ("sample logits.npy --config a.yaml", "yaml"),
        ("generate a.yaml --config a.json", "transformers"),
    ],
)
def test_it_sets_up_the_extras_that_the_command_needs(tmp_path, line, extras):
    for name in ("scripts/setup", ".venv/bin/gpusample"):
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text('#!/bin/sh\necho "$#:$*"\n')
        path.chmod(0o755)
    script = shutil.copy(Path(__file__).parents[2] / "scripts" / "run", tmp_path / "scripts")
    done = subprocess.run(["bash", script, *line.split()], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [f"{len(each.split())}:{each}" for each in (extras, line or "demo")]
