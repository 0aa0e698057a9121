"""`gpusample generate` with settings as text, on a small model in a folder."""

import json

import pytest

import gpusample as gs
from gpusample.cli import main

transformers = pytest.importorskip("transformers")

from tiny_models import tiny_model  # noqa: E402
from tiny_tokenizers import byte_level  # noqa: E402

import gpusample.integrations.transformers as integration  # noqa: E402


def tokenizer_with(*added):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(290), eos_token="</s>")
    tokenizer.add_tokens(list(added))
    return tokenizer


TOKENIZER = tokenizer_with("<think>", "</think>")
VOCABULARY = gs.Vocabulary.from_tokenizer(TOKENIZER)
LETTERS = ["--allowed-token-ids", ",".join(str(VOCABULARY.encode(each)[0]) for each in "bjkqBJKQ")]


@pytest.fixture
def write(tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)

    def run(*arguments, prompt="the", config=None, status=0):
        if config is not None:
            (path := tmp_path / "settings.json").write_text(json.dumps(config))
            arguments = (*arguments, "--config", str(path))
        common = ["--model", str(tmp_path), "--backend", "cpu", "--model-device", "cpu", "--seed", "7"]
        assert (
            main(["generate", prompt, *common, "--max-tokens", "24", "--temperature", "3", *arguments])
            == status
        )
        out, err = capsys.readouterr()
        run.err = err
        return err if status else out.removesuffix("\n")

    return run


@pytest.fixture
def used(monkeypatch):
    """The parameters of each run."""
    seen, generate = [], integration.generate
    monkeypatch.setattr(
        integration,
        "generate",
        lambda model, params, **more: seen.append(params) or generate(model, params, **more),
    )
    return seen


def test_banned_strings_from_a_flag_and_from_a_config(write):
    plain = write(*LETTERS)
    first, second = plain[:3].swapcase(), plain[10:12]
    text = write(*LETTERS, "--banned-strings", first, second)
    assert len(text) == 24
    assert first.lower() not in text.lower()
    assert second.lower() not in text.lower()
    assert write(*LETTERS, "--banned-strings", first, config={"banned_strings": [second]}) == text


def test_banned_strings_as_presets_have_them(write):
    start = write(*LETTERS)[:3]
    text = write(*LETTERS, "--banned-strings", start)
    assert not text.startswith(start)
    for source, config in [
        ("koboldcpp", {"banned_tokens": [start], "top_k": 0, "top_p": 1}),
        ("sillytavern", {"banned_tokens": f'[1]\n"{start}"'}),
        ("sillytavern", {"global_banned_tokens": f'"{start}"'}),
    ]:
        unbanned = {key: value for key, value in config.items() if "banned" not in key}
        flags = [*LETTERS, "--from", source]
        assert write(*flags, config=config) == write(*flags, "--banned-strings", start, config=unbanned)
        assert write(*flags, config=config) != write(*flags, config=unbanned)


def test_a_temperature_of_zero_is_greedy_over_any_config(write):
    config = {"dynatemp_range": 5, "xtc_probability": 1, "xtc_threshold": 0.001, "typical_p": 0.2}
    greedy = write("--temperature", "0")
    assert write("--temperature", "0", "--from", "llama-cpp", config=config) == greedy
    assert write("--temperature", "0", "--dynatemp-range", "5") != greedy


def test_ignore_eos_writes_past_the_end_token(write, tmp_path):
    transformers.GenerationConfig(eos_token_id=50).save_pretrained(tmp_path)
    for ignores, count in [(False, 1), (True, 24)]:
        write("--from", "openai", config={"ignore_eos": ignores, "logit_bias": {"50": 100}})
        assert f"[{count} tokens" in write.err


@pytest.mark.parametrize("source", ["openai", "koboldcpp"])
def test_a_configs_bias_lifts_no_ban_of_the_model(write, used, tmp_path, source):
    (tmp_path / "generation_config.json").write_text('{"sequence_bias": [[[50], -Infinity]]}')
    write("--from", source, config={"logit_bias": {"50": 100, "51": 1}})
    assert used[0].logit_bias == {50: float("-inf"), 51: 1}


def test_what_a_config_asks_beyond_sampling_gets_a_warning(write):
    write("--from", "llama-cpp", config={"stop": ["x"], "n_predict": 2, "grammar": "", "stream": True})
    assert [line.split()[3] for line in write.err.splitlines() if "warning" in line] == ["stop", "n_predict"]
    assert "leave logprobs out" in write("--from", "openai", config={"logprobs": 2}, status=2)


def test_a_key_that_tunes_what_only_a_flag_turns_on_gets_a_warning(write, used):
    config = {"dry_base": 3, "dry_allowed_length": 4, "xtc_threshold": 0.3, "penalize_prompt": "none"}

    def warned(*flags):
        write("--from", "openai", *flags, config=config)
        return [line.split()[3] for line in write.err.splitlines() if "warning" in line]

    assert warned() == warned("--dry-multiplier", "0") == []
    assert warned("--presence-penalty", "1") == ["penalize_prompt"]
    assert warned("--dry-multiplier", "1", "--dry-allowed-length", "3") == ["dry_base"]
    assert warned("--xtc-probability", "1") == []
    assert used[-1].xtc_threshold == 0.3


def test_bad_words_from_a_flag_and_from_a_request(write):
    word = write(*LETTERS)[:2]
    assert word not in write(*LETTERS, "--bad-words", word)
    assert word not in write(*LETTERS, "--from", "openai", config={"bad_words": [word]})


def test_dry_breakers_from_text(write, used):
    write("--dry-multiplier", "0.8")
    write("--dry-multiplier", "0.8", "--dry-breakers")
    write("--from", "llama-cpp", config={"dry_multiplier": 0.8})
    write("--dry-multiplier", "0.8", "--dry-breakers", "The Narrator:")
    usual, narrator = map(VOCABULARY.dry_breakers, (["\n", ":", '"', "*"], ["The Narrator:"]))
    found = [{name: getattr(params, name) for name in usual} for params in used]
    assert found == [dict.fromkeys(usual, ()), usual, usual, narrator]


def test_a_thinking_budget_finds_the_markers(write):
    assert write(*LETTERS, "--thinking-budget", "3", prompt="<think>")[3:11] == "</think>"
    assert (
        write(*LETTERS, "--thinking-budget", "2", "--thinking-markers", "[[", "]]", prompt="[[")[2:4] == "]]"
    )


def test_a_model_without_markers_is_told_the_flag(write, tmp_path):
    tokenizer_with().save_pretrained(tmp_path)
    assert "--thinking-markers" in write("--thinking-budget", "3", status=2)


def test_a_models_forced_tokens_keep_transformers_meaning(write, tmp_path):
    plain = write(*LETTERS, prompt="the the")
    (last,) = VOCABULARY.encode(plain[-1].swapcase())
    transformers.GenerationConfig(forced_bos_token_id=50, forced_eos_token_id=last).save_pretrained(tmp_path)
    assert write(*LETTERS, prompt="the the") == plain[:-1] + plain[-1].swapcase()


@pytest.mark.parametrize("flag", ["--banned-strings", "--bad-words", "--dry-breakers"])
def test_an_empty_string_is_refused_before_a_model_loads(flag, capsys):
    assert main(["generate", "--model", "nowhere", flag, ""]) == 2
    assert flag in capsys.readouterr().err
