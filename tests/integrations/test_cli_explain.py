"""`gpusample explain` beside `gpusample generate`, on a small model in a folder."""

import json
import re

import pytest

from gpusample.cli import main

transformers = pytest.importorskip("transformers")

from tiny_models import tiny_model  # noqa: E402
from tiny_tokenizers import byte_level  # noqa: E402

import gpusample.integrations.transformers as integration  # noqa: E402

TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(290), eos_token="</s>")
ONE_TOKEN, SEVERAL = "t", "the cat and the dog"


@pytest.fixture
def first(tmp_path, capsys, monkeypatch):
    """The token that both commands give, under a generation config."""
    tiny_model().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    outputs, generate = [], integration.generate

    def watched(*arguments, **more):
        outputs.append(generate(*arguments, **more))
        return outputs[-1]

    monkeypatch.setattr(integration, "generate", watched)

    def run(prompt, *flags, **config):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        arguments = [prompt, "--raw", "--model", str(tmp_path), "--backend", "cpu", "--model-device", "cpu"]
        arguments += ["--seed", "7", "--temperature", "0", *map(str, flags)]
        assert main(["generate", *arguments]) == 0
        capsys.readouterr()
        assert main(["explain", *arguments]) == 0
        run.out, run.err = capsys.readouterr()
        token = outputs[-1][0, len(TOKENIZER.encode(prompt))].item()
        assert run.out.startswith(f"Token {token} ")
        return token

    return run


def test_a_ban_on_the_first_token_is_applied_and_named(first):
    greedy = first(SEVERAL)
    assert first(SEVERAL, begin_suppress_tokens=[greedy]) != greedy
    assert re.search(rf"^ *{greedy} .* dropped by begin_suppress_ids", first.out, re.MULTILINE)
    assert "generation config" not in first.err
    assert first(SEVERAL, "--begin-suppress-ids", 50, begin_suppress_tokens=[greedy]) != greedy
    assert first(SEVERAL, "--forced-ids", f"0={greedy}", begin_suppress_tokens=[greedy]) == greedy


def test_a_forced_first_token_follows_a_prompt_of_one_token(first):
    assert first(ONE_TOKEN, forced_bos_token_id=50, begin_suppress_tokens=[50]) == 50
    assert "generation config" in first.err
    assert first(SEVERAL, forced_bos_token_id=50) != 50


def test_a_forced_last_token_is_the_first_only_of_one(first):
    assert first(SEVERAL, forced_eos_token_id=50) != 50
    assert first(SEVERAL, "--max-tokens", 1, forced_eos_token_id=50) == 50
    assert first(SEVERAL, "--max-tokens", 1, "--temperature", 1, forced_eos_token_id=[50, 51]) in (50, 51)


def test_renormalised_logits_change_what_a_penalty_does(first):
    (seen,) = TOKENIZER.encode(ONE_TOKEN)
    # This puts its score just below 0, which leads only among log-probabilities.
    flags = ["--logit-bias", f"{seen}=-20", "--repetition-penalty", 0.001]
    assert first(ONE_TOKEN, *flags, renormalize_logits=True) == seen != first(ONE_TOKEN, *flags)


def test_min_tokens_holds_back_the_models_end_token_beside_other_stop_tokens(first):
    greedy = first(SEVERAL)
    assert first(SEVERAL, "--min-tokens", 1, "--stop-token-ids", 50, eos_token_id=greedy) != greedy
