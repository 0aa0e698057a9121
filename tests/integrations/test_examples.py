"""The scripts in examples/, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from models import require_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.long
@pytest.mark.model
def test_speculative_decoding_accepts_drafts_and_changes_no_token(backend):
    require_model("openai-community/gpt2")
    require_model("distilbert/distilgpt2")
    command = [sys.executable, EXAMPLES / "speculative.py", "--tokens", "24", "--backend", backend]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    plain, shared_noise, with_probs = done.stdout.split("\n\n")
    assert "24 tokens" in plain
    assert "equals plain decoding: yes" in shared_noise
    assert shared_noise.splitlines()[-1] == plain.splitlines()[-1]
    for report in (shared_noise, with_probs):
        accepted, drafted = map(int, re.search(r"accepted (\d+) of (\d+)", report).groups())
        assert 0 < accepted < drafted


@pytest.mark.long
@pytest.mark.model
def test_importance_ratios_start_at_one_only_within_the_kept_sets():
    require_model("distilbert/distilgpt2")
    command = [sys.executable, EXAMPLES / "importance_ratios.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    kept, whole, (norm,), (entropy, count) = (
        [float(each) for each in re.findall(r"[\d.]+", line)] for line in done.stdout.splitlines()
    )
    assert kept == pytest.approx([1, 1], abs=1e-3)
    assert 0.89 < whole[0] < 0.91
    assert norm > 0
    assert entropy > 0
    assert count > 1
