"""The `gpusample` command."""

import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import DATA
from models import SMOLLM2, require_model

import gpusample as gs
from gpusample.backends import kompute_build
from gpusample.cli import demo, main, serve

COMMAND = [sys.executable, "-m", "gpusample"]


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def rows(real_rows, tmp_path, monkeypatch):
    """Four real rows, also saved as logits.npy in the working folder."""
    monkeypatch.chdir(tmp_path)
    np.save("logits.npy", real_rows[52:56])
    return real_rows[52:56]


@pytest.fixture
def sample(cli, rows):
    def run(*arguments):
        status, out, err = cli("sample", "logits.npy", "--backend", "cpu", *arguments)
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)

    return run


def assert_refused(outcome, *causes):
    status, out, err = outcome
    assert (status, out) == (2, "")
    assert err.count("\n") == 1
    for cause in causes:
        assert cause in err


def test_without_a_command_it_lists_them(cli):
    status, out, _ = cli()
    assert status == 0
    for command in ("demo", "generate", "serve", "sample", "info", "check", "setup"):
        assert command in out
        assert cli(command, "--help")[1].startswith(f"usage: gpusample {command}")


def test_info_names_every_device_and_every_reason(cli):
    status, out, _ = cli("info")
    assert status == 0
    for info in gs.devices():
        assert (info.reason or info.label) in out
        assert info.name in out
    assert f"default is {gs.get_device().label}" in out


def test_setup_reports_a_failed_build(cli, monkeypatch):
    def fail():
        raise gs.BackendUnavailableError("a C++ compiler is missing")

    monkeypatch.setattr(kompute_build, "install", fail)
    assert cli("setup", "vulkan") == (1, "", "gpusample: a C++ compiler is missing\n")


def test_demo_samples_real_rows_on_every_device(cli, real_rows):
    logits, _ = demo._load()
    np.testing.assert_array_equal(logits, real_rows[[3, 52, 54]])
    status, out, _ = cli("demo")
    working = [info for info in gs.devices() if info.available]
    token = gs.sample(logits, demo._PARAMS, backend="cpu").tolist()[1]
    assert status == 0
    assert out.count(f"row 1:  {token} '") == out.count("ms a step") == len(working)
    assert all(info.name in out for info in working)
    assert ("agree" in out) == (len(working) > 1)
    assert "None" not in out


def test_demo_fails_when_a_device_disagrees(cli, monkeypatch):
    cpu = gs.get_device("cpu").info
    monkeypatch.setattr(demo, "devices", lambda: [dataclasses.replace(cpu, backend="vulkan"), cpu])
    monkeypatch.setattr(demo, "_draw", lambda logits, backend: ([[len(backend)]], 1.0))
    status, out, _ = cli("demo")
    assert status == 1
    assert "vulkan:0 drew other tokens" in out


def test_sample_prints_what_the_library_draws(sample, rows, target):
    flags = ["--backend", target["backend"], "--plan", target["plan"], "--position", 3]
    report = sample(*flags, "--seed", 7, "--temperature", 1.5, "--top-k", 40)
    params = gs.SamplingParams(seed=7, temperature=1.5, top_k=40)
    assert report == {
        "tokens": gs.sample(rows, params, position=3, backend="cpu").tolist(),
        "status": ["OK"] * 4,
        "params": {"seed": 7, "temperature": 1.5, "top_k": 40},
        "backend": gs.get_device(target["backend"]).label,
    }


def test_every_field_has_a_flag(cli):
    flags = re.findall(r"--[a-z0-9-]+", cli("sample", "--help")[1])
    assert {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(gs.SamplingParams)} <= {
        *flags
    }


@pytest.mark.parametrize(
    ("flags", "params"),
    [
        (["--top-p", ".5", "--top-k", "-1"], {"top_p": 0.5, "top_k": -1}),
        (["--frequency-penalty", "-1e-3"], {"frequency_penalty": -1e-3}),
        (["--round-bf16", "--no-repetition-compounds"], {"round_bf16": True}),
        (["--no-repeat-ngram-size", "3"], {"no_repeat_ngram_size": 3}),
        (["--penalize-prompt", "all"], {"penalize_prompt": "all"}),
        (["--order", "min_p, top_k"], {"order": ["min_p", "top_k"]}),
        (["--allowed-token-ids", "4,5"], {"allowed_token_ids": [4, 5]}),
        (["--bad-words-ids", "1+2,3"], {"bad_words_ids": [[1, 2], [3]]}),
        (["--logit-bias", "5=-2.5,7=-inf"], {"logit_bias": {"5": -2.5, "7": "-inf"}}),
        (["--seed", str(2**64 - 2), "--dry-window", "none"], {"seed": 2**64 - 2}),
    ],
)
def test_each_form_of_flag(sample, flags, params):
    assert sample(*flags)["params"] == params


def test_logprobs_are_strict_json(sample, rows):
    report = sample("--top-k", 1, "--logprobs", 2, "--logprobs-mode", "processed")
    assert report["top_ids"] == [[token, -1] for token in rows.argmax(axis=1)]
    assert report["top_logprobs"] == [[0, None]] * 4
    assert (report["logprobs"], report["ranks"]) == ([0] * 4, [1] * 4)


def test_the_other_arrays_and_the_vocabulary_window(sample, rows):
    mask = np.arange(100) % 2 == 1
    np.save("mask.npy", mask)
    np.save("unconditional.npy", rows[::-1])
    arrays = ["--mask", "mask.npy", "--unconditional", "unconditional.npy", "--guidance-scale", 3]
    report = sample(*arrays, "--vocab-size", 100, "--vocab-start", 1000, "--temperature", 0)
    guided = 3 * rows[:, :100].astype(float) - 2 * rows[::-1, :100].astype(float)
    assert report["tokens"] == (1000 + np.where(mask, guided, -np.inf).argmax(axis=1)).tolist()


def test_a_row_without_a_token_is_reported_beside_the_others(cli, rows):
    np.save("logits.npy", [[0, np.nan], [np.nan, np.nan]])
    status, out, err = cli("sample", "logits.npy", "--backend", "cpu")
    report = json.loads(out)
    assert (status, report["tokens"], report["status"]) == (1, [0, -1], ["NAN", "EMPTY|NAN"])
    assert "row 1 drew no token" in err


@pytest.mark.parametrize(
    ("source", "config"),
    [
        ("hf", {"do_sample": True, "top_k": 20, "eos_token_id": 2}),
        ("openai", {"temperature": 0.4, "logit_bias": {"5": -100}, "messages": []}),
        ("llama-cpp", {"repeat_penalty": 1.1, "samplers": ["penalties", "temperature", "min_p"]}),
        ("ollama", {"options": {"top_k": 7, "num_ctx": 4096}}),
        (None, {"min_p": 0.1, "logit_bias": {"5": "-inf"}}),
    ],
)
def test_flags_override_a_config(sample, rows, source, config):
    Path("config.json").write_text(json.dumps(config))
    report = sample(
        "--config", "config.json", *(["--from", source] if source else []), "--seed", 3, "--top-p", 0.7
    )
    read = getattr(gs.SamplingParams, "from_" + (source or "dict").replace("-", "_"))
    expected = read(config).replace(seed=3, top_p=0.7)
    assert gs.SamplingParams.from_dict(report["params"]) == expected
    assert report["tokens"] == gs.sample(rows, expected, backend="cpu").tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_saved_on_windows(sample, encoding):
    Path("config.json").write_bytes('{\r\n "user": "Zoë",\r\n "top_p": 0.25\r\n}\r\n'.encode(encoding))
    assert sample("--config", "config.json", "--from", "openai")["params"]["top_p"] == 0.25


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{\n"top_k": 5\n"top_p": 1}', "line 3"),
        (b'{"user": "Zo\xeb"}', "can't decode"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[1]", "one JSON object"),
        (b'{"top_p": NaN}', "top_p must be"),
        (b'{"prompt": "Hi", "top_k": 5}', "add --from"),
    ],
)
def test_a_broken_config(cli, rows, content, cause):
    Path("config.json").write_bytes(content)
    assert_refused(cli("sample", "logits.npy", "--config", "config.json"), "config.json", cause)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda _: b"1,2,3,4,5,6",
        lambda file: file[:200],
        lambda file: file.replace(b"}", b" ", 1),
        lambda file: file.replace(b"(4, 49152)", b"(True,)   ", 1),
        lambda file: file.replace(b"'<f2'", b"',f2'", 1),
        lambda file: file.replace(b"'<f2'", b"()   ", 1),
    ],
    ids=["empty", "text", "cut short", "header", "shape", "misspelt type", "empty type"],
)
def test_broken_logits(cli, rows, damage):
    Path("logits.npy").write_bytes(damage(Path("logits.npy").read_bytes()))
    assert_refused(cli("sample", "logits.npy"), "logits.npy is not an array")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sample", "absent.npy"], "absent.npy: No such file"),
        (["sample", "logits.npy", "--config", "absent.json"], "absent.json: No such file"),
        (["sample", "logits.npy", "--from", "hf"], "needs --config"),
        (["sample", "logits.npy", "--top-p", "2"], "top_p must be"),
        (["sample", "logits.npy", "--top-p", "0,9"], "--top-p: expected NUMBER"),
        (["sample", "logits.npy", "--logit-bias", "5"], "expected ID=BIAS"),
        (["sample", "logits.npy", "--backend", "metal"], "cuda, vulkan or cpu"),
        (["generate", "--max-tokens", "0"], "--max-tokens must be"),
        (["generate", "--temperature", "-1"], "temperature must be"),
        (["generate", ""], "empty"),
        (["generate", "caf\udce9"], "not valid"),
        (["setup", "cuda"], "vulkan"),
    ],
)
def test_bad_arguments(cli, rows, arguments, cause):
    assert_refused(cli(*arguments), cause)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "sample", DATA / "smollm2_logits.npy", "--backend", "cpu", "--top-k", "1"]
    with os.fdopen(writer, "wb") as closed:
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_is_quiet(cli, monkeypatch):
    monkeypatch.setattr(demo, "devices", lambda: signal.default_int_handler(signal.SIGINT, None))
    status, _, err = cli("demo")
    assert (status, err) == (130, "")


@pytest.mark.parametrize("command", ["generate", "explain"])
def test_a_command_without_pytorch_names_the_extra(cli, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, _, err = cli(command, "--backend", "cpu")
    assert status == 1
    assert f"{command} needs PyTorch" in err
    assert "transformers extra" in err


def test_generate_from_a_folder_without_a_model(cli, tmp_path):
    pytest.importorskip("transformers")
    status, _, err = cli("generate", "--backend", "cpu", "--model", tmp_path)
    assert (status, err.count("\n")) == (1, 1)
    assert f"cannot load {tmp_path}" in err


@pytest.mark.long
@pytest.mark.model
def test_generate_answers_as_a_chat_and_stops(cli):
    require_model(SMOLLM2)
    status, text, summary = cli("generate", "What is the capital of France?", "--seed", 7, "--backend", "cpu")
    assert status == 0
    assert "Paris" in text
    assert "What is" not in text
    assert "64 tokens" not in summary


@pytest.mark.long
@pytest.mark.model
def test_generate_samples_by_default_and_prints_a_seed_that_repeats(cli):
    command = ["generate", "Once", "--model", require_model("distilbert/distilgpt2"), "--backend", "cpu"]
    _, text, summary = cli(*command, "--max-tokens", 16)
    seed = int(re.search(r"seed (\d+)", summary)[1])
    assert cli(*command, "--max-tokens", 16, "--seed", seed)[1] == text
    assert len({cli(*command, "--max-tokens", 16, "--seed", seed)[1] for seed in (1, 2)}) == 2
    status, _, err = cli(*command, "--max-tokens", 1024)
    assert status == 2
    assert "exceed the model's 1024" in err


@pytest.fixture
def llama(tmp_path, monkeypatch):
    """The addresses that `serve` asks for, none of which is opened. Its model.gguf is cut short."""
    asked = []

    def create_server(address, family):
        asked.append(address)
        listener = mock.MagicMock()
        listener.__enter__.return_value.getsockname.return_value = address
        return listener

    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.setenv("HOST", "0.0.0.0")  # llama-cpp-python's own command would follow it
    monkeypatch.chdir(tmp_path)
    Path("model.gguf").write_bytes(b"GGUF")
    return asked


@pytest.mark.parametrize(
    ("options", "host", "warns"),
    [
        ([], "127.0.0.1", False),
        (["--host", "::1"], "::1", False),
        (["--host", "0.0.0.0"], "0.0.0.0", True),
        (["--host", "::"], "::", True),
        (["--host", "0.0.0.0", "--api-key", "secret"], "0.0.0.0", False),
    ],
)
def test_serve_warns_when_it_leaves_loopback_without_a_key(cli, llama, options, host, warns):
    status, _, err = cli("serve", "model.gguf", "--backend", "cpu", *options)
    assert llama == [(host, 8000)]
    assert ("set --api-key" in err) == warns
    assert status == 1
    assert "cannot load model.gguf" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.gguf"], "cannot read missing.gguf"),
        ([__file__], "not a GGUF file"),
        (["model.gguf", "--port", "70000"], "--port"),
        (["model.gguf", "--api-key", ""], "API key is empty"),
        (["model.gguf", "--host", ""], "--host"),
        (["model.gguf", "--set", "n_ctx"], "NAME=VALUE"),
        (["model.gguf", "--set", "nctx=5"], "did you mean n_ctx?"),
        (["model.gguf", "--set", "n_ctx=many"], "n_ctx is not valid"),
        (["model.gguf", "--set", "host=0.0.0.0"], "give --host"),
    ],
)
def test_serve_refuses(cli, llama, arguments, cause):
    assert_refused(cli("serve", *arguments), cause)
    assert llama == []


def test_serve_names_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(gs.GpuSampleError, match="in use"):
        serve._listen(*taken.getsockname())


def test_serve_names_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    status, _, err = cli("serve", "model.gguf")
    assert status == 1
    assert "serve extra" in err
