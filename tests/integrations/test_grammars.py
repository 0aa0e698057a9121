"""Bitmasks from xgrammar and llguidance, passed on untouched, make a real model write valid JSON."""

import json

import numpy as np
import pytest

import gpusample as gs

jsonschema, torch, transformers = map(pytest.importorskip, ("jsonschema", "torch", "transformers"))
pytestmark = pytest.mark.model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
}
MOST_TOKENS = 40


class XGrammar:
    """Fills a PyTorch tensor."""

    def __init__(self, tokenizer, rows):
        xgrammar = pytest.importorskip("xgrammar")
        compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer), max_threads=1)
        grammar = compiler.compile_json_schema(json.dumps(SCHEMA), any_whitespace=False)
        self.matchers = [xgrammar.GrammarMatcher(grammar) for _ in range(rows)]
        self.mask = xgrammar.allocate_token_bitmask(rows, len(tokenizer))
        self.apply = xgrammar.apply_token_bitmask_inplace

    def fill(self, row):
        self.matchers[row].fill_next_token_bitmask(self.mask, row)

    def consume(self, row, token):
        return self.matchers[row].accept_token(token)


class LLGuidance:
    """Fills a NumPy array."""

    def __init__(self, tokenizer, rows):
        llguidance, hf, self.arrays = map(
            pytest.importorskip, ("llguidance", "llguidance.hf", "llguidance.numpy")
        )
        grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
        pieces = hf.from_tokenizer(tokenizer)
        self.matchers = [llguidance.LLMatcher(pieces, grammar) for _ in range(rows)]
        self.mask = self.arrays.allocate_token_bitmask(rows, len(tokenizer))

    def fill(self, row):
        self.arrays.fill_next_token_bitmask(self.matchers[row], self.mask, row)

    def consume(self, row, token):
        return self.matchers[row].consume_token(token)

    def apply(self, logits, mask):
        self.arrays.apply_token_bitmask_inplace(logits.numpy(), mask)


@pytest.fixture(scope="module")
def pretrained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")


@pytest.mark.long
@pytest.mark.parametrize("library", [XGrammar, LLGuidance])
def test_masks_go_in_as_they_come(library, backend, pretrained):
    tokenizer, model = pretrained
    end = tokenizer.eos_token_id
    settings = [
        {"temperature": 0},
        {"temperature": 1.5},
        {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3},
    ]
    grammar = library(tokenizer, len(settings))
    # The prompt does not ask for JSON, so only the masks can bring it about.
    prompt = tokenizer.encode("My favourite animal is")
    ids, cache = torch.tensor([prompt] * len(settings)), None
    running = list(range(len(settings)))

    with gs.Sampler(len(tokenizer), backend=backend) as sampler, torch.inference_mode():
        sequences = [
            sampler.add(gs.SamplingParams(seed=3, stop_token_ids=[end], **own), prompt) for own in settings
        ]
        for _ in range(MOST_TOKENS):
            output = model(ids, cache=cache)
            logits, cache = output.logits[:, -1], output.cache
            for row in running:
                grammar.fill(row)

            masked = logits.clone()
            grammar.apply(masked, grammar.mask)
            ours = gs.filter_logits(logits, mask=grammar.mask, backend=backend)
            np.testing.assert_array_equal(ours, masked)

            tokens = sampler.step(logits, sequences, mask=grammar.mask).tolist()
            assert all(grammar.consume(row, tokens[row]) for row in running)
            ids, running = torch.tensor(tokens)[:, None], [row for row in running if tokens[row] != end]
            if not running:
                break

        assert not running
        for sequence in sequences:
            jsonschema.validate(json.loads(tokenizer.decode(sequence.tokens[:-1])), SCHEMA)
