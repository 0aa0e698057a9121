"""Runs the Python blocks of the docs, each as a test that first runs the blocks above it.

To cover another page, add it to PAGES. To let blocks use a name that they do not define, add a fixture of
that name to SUPPLIED.
"""

import itertools
import re
from pathlib import Path

import pytest
from conftest import require

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "docs/api.md",
    "docs/explain.md",
    "docs/hub.md",
    "docs/settings.md",
    "docs/speculation.md",
    "docs/stages.md",
    "docs/own-stages.md",
    "docs/text.md",
    "docs/training.md",
    "docs/transformers.md",
]
SUPPLIED = ["forward", "tokenizer"]
OPTIONAL_MODULES = ["cupy", "llguidance", "torch", "transformers", "xgrammar"]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Block:
    def __init__(self, page, line, source):
        self.id = f"{page}:{line}"
        self.code = compile("\n" * (line - 1) + source, ROOT / page, "exec")  # tracebacks show the page
        bare = re.sub(r"#.*", "", source)
        self.fixtures = [name for name in SUPPLIED if re.search(rf"\b{name}\b", bare)]
        self.modules = [name for name in OPTIONAL_MODULES if re.search(rf"(import|from) {name}\b", bare)]
        self.cuda = '"cuda"' in bare
        self.downloads = "tokenizer" in self.fixtures or "from_pretrained" in bare or NAME in bare

    @property
    def runs_anywhere(self):
        """Later blocks may build only on these, so that one missing library skips one test."""
        return not (self.cuda or self.downloads or self.modules)


def blocks_of(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    fences = re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    blocks = [Block(page, text.count("\n", 0, fence.start(1)) + 1, fence[1]) for fence in fences]
    assert blocks, f"{page} has no Python block"
    return blocks


def cases():
    for blocks in map(blocks_of, PAGES):
        for index, block in enumerate(blocks):
            chain = [*(earlier for earlier in blocks[:index] if earlier.runs_anywhere), block]
            marks = [pytest.mark.gpu] * block.cuda + [pytest.mark.model] * block.downloads
            for backend in ["cuda"] if block.cuda else ["cpu", "vulkan", "cuda"]:
                yield pytest.param(chain, backend, id=f"{block.id}-{backend}", marks=marks)


@pytest.fixture
def forward(real_rows):
    """Stands in for the model with logits recorded from it."""
    rows = itertools.cycle(range(len(real_rows)))
    return lambda sequences: real_rows[[next(rows) for _ in sequences]]


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")


@pytest.mark.parametrize(("chain", "default_backend"), list(cases()))
def test_block(chain, default_backend, request, monkeypatch, tmp_path):
    require(default_backend)
    for name in chain[-1].modules:
        module = pytest.importorskip(name)
        if name == "torch" and chain[-1].cuda and not module.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
    names = {name: request.getfixturevalue(name) for block in chain for name in block.fixtures}
    monkeypatch.setenv("GPUSAMPLE_BACKEND", default_backend)
    monkeypatch.chdir(tmp_path)
    for block in chain:
        exec(block.code, names)
