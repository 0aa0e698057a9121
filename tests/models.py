"""Real models for the tests."""

from functools import cache

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def _unreachable(name):
    hub = pytest.importorskip("huggingface_hub")
    if isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str):
        return None
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))  # unlike a download, tries only once
    except Exception as error:
        return str(error)
    return None


def require_model(name):
    """Returns the name. Skips the test if the model is neither cached nor within reach."""
    pytest.importorskip("transformers")
    if reason := _unreachable(name):
        pytest.skip(f"cannot download {name}: {reason}")
    return name
