"""`from_file` and `--config`: each program's files, as people save them."""

import json
import re
import sys

import numpy as np
import pytest
from conftest import DATA

import gpusample as gs
from gpusample.cli import _parser, main, options
from gpusample.presets.files import MAX_FILE_BYTES, MAX_YAML_BYTES

P = gs.SamplingParams
PRESETS = DATA / "presets"
LLAMA = ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature")
WEBUI = ("top_n_sigma", "top_k", "top_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "min_p", "xtc")
ON_LLAMA = P(order=LLAMA, penalize_prompt="all", penalty_window=64)
MEANS = {
    "sillytavern.json": ON_LLAMA.replace(
        order=LLAMA[1:],
        min_p=0.04,
        temperature=1.15,
        repetition_penalty=1.05,
        presence_penalty=0.2,
        penalty_window=512,
        dry_multiplier=0.7,
        dry_breaker_ids=list(b"\n:"),
        dry_breaker_sequences=[list(b"The Narrator")],
    ),
    "webui.yaml": P(
        order=(*WEBUI, "temperature"),
        eta_cutoff=0.0003,
        min_p=0.08,
        dynatemp_range=0.4,
        repetition_penalty=1.1,
        penalize_prompt="all",
    ),
    "koboldcpp.json": P(
        order=("temperature", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc"),
        temperature=0.9,
        top_p=0.9,
        top_n_sigma=1.5,
        repetition_penalty=1.08,
        penalty_window=256,
        penalize_prompt="all",
        xtc_threshold=0.2,
        dry_window=320,
    ),
    "lmstudio.preset.json": ON_LLAMA.replace(temperature=0.3, top_k=20, top_p=0.95, repetition_penalty=1.15),
    "Modelfile": ON_LLAMA.replace(temperature=0.4, top_k=40, top_p=0.8, repetition_penalty=1.2),
}


def tokenize(text):
    return list(text.encode())


@pytest.fixture
def read(tmp_path):
    def run(content, name="settings.json", **arguments):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return P.from_file(tmp_path / name, tokenize=tokenize, **arguments)

    return run


def upper_keys(text):
    return re.sub(r'(?m)"[\w.]+":|^\w+:|"llm\.[\w.]+"|^\w+ \w+ ', lambda key: key[0].upper(), text).encode()


SAVED = {
    "as it is": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "upper case": upper_keys,
    "quoted numbers": lambda text: re.sub(
        r"(?m)((?:: |^PARAMETER \w+ ))(\d[\d.]*)", r'\1"\2"', text
    ).encode(),
}


@pytest.mark.parametrize("name", MEANS)
@pytest.mark.parametrize("saved", SAVED)
def test_each_programs_file_has_its_meaning(read, name, saved):
    assert read(SAVED[saved]((PRESETS / name).read_text()), name, strict=True) == MEANS[name]


def studio(**fields):
    listed = [
        {"key": "llm.prediction." + key.replace("_", "."), "value": each} for key, each in fields.items()
    ]
    return {"operation": {"fields": listed}}


def tavern(**keys):
    return {"temp": 0.7, "top_p": 0.5, **keys}


def running(params):
    return [name for name in params.order if name in ("temperature", "top_p")]


USUAL_LISTS = {
    "samplers": ["penalties", "top_k", "typ_p", "tfs_z", "typical_p", "top_p", "temperature"],
    "sampler_priority": ["repetition_penalty", "temperature", "dynamic_temperature", "top_k", "top_p"],
    "sampler_order": [6, 0, 1, 3, 4, 2, 5],
    "temperature_last": True,
}


@pytest.mark.parametrize(
    ("changed", "first"),
    [
        ({}, "top_p"),
        ({"temperature_last": False}, "temperature"),
        ({"samplers": ["temperature", "top_p"]}, "temperature"),
        ({"sampler_order": [6, 5, 0, 1, 3, 4, 2]}, "temperature"),
    ],
)
def test_sillytavern_follows_the_list_that_was_changed(read, changed, first):
    assert running(read(tavern(**USUAL_LISTS | changed)))[0] == first


@pytest.mark.parametrize(
    ("content", "name", "fields"),
    [
        (tavern(dynatemp=True, min_temp=0.5, max_temp=1), "", {"temperature": 0.75, "dynatemp_range": 0.25}),
        (
            tavern(rep_pen=1.1, rep_pen_range=0, eta_cutoff=5),
            "",
            {"penalty_window": None, "eta_cutoff": 5e-4},
        ),
        (tavern(dry_multiplier=1, dry_penalty_last_n=0), "", {"dry_window": None}),
        (tavern(banned_tokens="[5, 6]\n\na"), "", {"bad_words_ids": ((5,), (6,), (97,))}),
        (tavern(banned_tokens='"a"', send_banned_tokens=False), "", {"bad_words_ids": ()}),
        (
            tavern(logit_bias=[{"text": text, "value": 2} for text in ("a", "{b}", "[5]", "")]),
            "",
            {"logit_bias": {5: 2, 32: 2, 97: 2, 98: 2}},
        ),
        ({"instruct": {}, "preset": tavern()}, "", {"temperature": 0.7}),
        ("{}", "a.yaml", {"temperature": 1, "penalty_window": 1024}),
        ("min_p: 1e-2\ndo_sample: yes", "a.YML", {"min_p": 0.01}),
        ("do_sample: false\ntop_k: 5", "a.yaml", {"temperature": 0, "top_k": 0}),
        ("dynatemp_low: 0.5\ndynatemp_high: 2", "a.yaml", {"temperature": 1, "dynatemp_range": 0}),
        (
            "dynamic_temperature: true\ndynatemp_high: 2",
            "a.yaml",
            {"temperature": 1.5, "dynatemp_range": 0.5},
        ),
        ("adaptive_target: 0", "a.yaml", {"adaptive_target": None}),
        ("mirostat_mode: 2\ntop_k: 5", "a.yaml", {"mirostat_tau": 5, "top_k": 5}),
        ("mirostat_mode: 2\ntemperature: 2\ntemperature_last: true", "a.yaml", {"temperature": 1}),
        (
            'dry_multiplier: 1\ndry_sequence_breakers: \'"\\n", "Al:"\'',
            "a.yaml",
            {"dry_breaker_ids": tuple(b"\n:"), "dry_window": 1024},
        ),
        (
            "sampler_priority: |-\n  min_p\n  xtc\n  temperature",
            "a.yaml",
            {"order": (*WEBUI, "temperature")},
        ),
        (
            {"rep_pen": 1.1, "sampler_seed": 4},
            "",
            {"temperature": 0.75, "top_k": 100, "top_p": 0.92, "seed": 4},
        ),
        (
            {"rep_pen_range": 0, "custom_token_bans": "5, 6"},
            "",
            {"penalty_window": 1, "bad_words_ids": ((5,), (6,))},
        ),
        ({"typical": 1, "top_p": 1, "adaptive_target": 0.5}, "", {"min_p": 0.002, "adaptive_target": 0.5}),
        ({"rep_pen": 1.1, "mirostat": 2}, "", {"repetition_penalty": 1.1, "top_k": 0, "mirostat_tau": 5}),
        ({"sampler_order": ["6", "5"]}, "", {"top_k": 0, "top_p": 1, "temperature": 0.75}),
        ({"model": [], "model_param": "m", "gendefaults": '{"top_k": 5}'}, "a.kcpps", {"top_k": 5}),
        ({"model_param": "m", "gendefaults": {"top_k": 5}}, "a.kcpps", {"top_k": 5, "top_p": 0.92}),
        (studio(), "", {"min_p": 0.05, "repetition_penalty": 1.1}),
        (studio(llama_tailFreeSampling={"checked": False, "value": 0.9}), "", {"temperature": 0.8}),
        (studio(llama_logitBias=[[5, "-inf"]]), "", {"logit_bias": {5: -np.inf}}),
        (
            studio(llama_mirostatSampling={"version": 2, "targetEntropy": 4, "learningRate": 0.2}),
            "",
            {"mirostat_tau": 4, "mirostat_eta": 0.2, "top_k": 0},
        ),
        ({"inference_params": {"temp": 0.2, "repeat_penalty": 1}}, "", {"temperature": 0.2, "top_k": 40}),
        (
            'FROM x\nSYSTEM "a\nPARAMETER top_k 1\n"\nMESSAGE user hi\n PARAMETER\tseed 4',
            "m",
            {"top_k": 40, "seed": 4},
        ),
        ({"temperature": 0.5}, "generation_config.json", {"temperature": 0}),
        ({"do_sample": True, "top_p": 0.5}, "", {"top_k": 50}),
        ({"model": "m", "messages": [], "temperature": 0.5}, "", {"top_k": 0}),
        ({"messages": [], "repeat_penalty": 1.1}, "", {"top_k": 40}),
        ({"options": {"top_k": 5}, "temperature": 0}, "", {"top_k": 5, "temperature": 0.8}),
        ({"default_generation_settings": {"params": {"top_k": 5}}}, "", {"top_k": 5, "min_p": 0.05}),
    ],
)
def test_defaults_units_and_forms(read, content, name, fields):
    params = read(content, name or "settings.json")
    assert {field: getattr(params, field) for field in fields} == fields


def test_sillytavern_lists_may_differ_where_it_makes_no_difference(read):
    penalties = {"freq_pen": 0.1, "presence_pen": 0.1, "temperature_last": False}
    changed = {"samplers": ["penalties", "temperature", "top_p"]}
    assert running(read(tavern(**USUAL_LISTS | penalties | changed))) == ["temperature", "top_p"]


def test_webui_xtc_spares_newline_and_the_end_tokens(read):
    params = read("xtc_probability: 0.5", "a.yaml", defaults=P(stop_token_ids=[2]))
    assert params.xtc_protected_ids == (ord("\n"), 2)


def test_to_dict_comes_back(read):
    params = P(mirostat_tau=3, forced_ids={0: 4}, sequence_bias=[([1, 2], -np.inf)], order=["min_p"])
    assert read(params.to_dict(), strict=True) == params


def test_source_decides_where_programs_differ(read):
    with pytest.raises(gs.ParameterError, match=r"openai, llama-cpp and koboldcpp would read it differently"):
        read({"temperature": 0.5})
    tops = [read({"temperature": 0.5}, source=each).top_k for each in ("gpusample", "llama-cpp", "koboldcpp")]
    assert tops == [0, 40, 100]
    with pytest.raises(gs.ParameterError, match="source must be one of"):
        read({}, source="kobold")


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (tavern(top_a=0.2), "", "top_a asks for top-a"),
        (tavern(tfs="0.9"), "", "tfs asks for tail-free"),
        (tavern(mirostat_mode=1), "", "mirostat_mode asks for Mirostat 1"),
        (tavern(temp="0,7"), "", "temp must be a finite number, not '0,7'"),
        (tavern(banned_tokens='"shivers"'), "", "banned_strings="),
        (tavern(rep_pen=1.1, sampler_order=[0, 1, 2, 3, 4, 5, 6]), "", "sampler_order asks for penalties"),
        (
            tavern(top_k=5, samplers=["temperature", "top_k", "top_p"], sampler_order=[2, 0, 5]),
            "",
            "samplers and sampler_order give different orders",
        ),
        ({"rep_pen": 1.1, "rep_pen_slope": 0.7}, "", "rep_pen_slope asks"),
        ({"rep_pen": 1.1, "banned_tokens": ["a"]}, "", "banned_strings="),
        (studio(llama_tailFreeSampling={"checked": True, "value": 0.9}), "", "llama.tailFreeSampling asks"),
        (studio(topKSampling="many"), "", "topKSampling must be"),
        ({"operation": {"fields": [1]}}, "", "a key and a value"),
        ({"vocab": {}}, "", "no key that says"),
        ("smoothing_factor: 0.3", "a.yaml", "smoothing_factor asks"),
        ("top_k: 5\n  top_p: : 1", "a.yaml", "not valid YAML: line 2"),
        ("a: &a [1]\nb: *a", "a.yaml", "alias"),
        ("a: !!python/name:os.getcwd", "a.yaml", "not valid YAML"),
        ("a: !!bool x", "a.yaml", "not valid YAML"),
        ("- 1", "a.yaml", "one YAML object"),
        pytest.param("- " * 1500, "a.yaml", "not valid YAML", id="deep"),
        ('FROM x\nSYSTEM """a\nPARAMETER top_k 1', "Modelfile", "line 2"),
        ("FROM x\nPARAMETER top_k", "Modelfile", "line 2"),
        ("FROM x\nPARAMETER top_k=5", "Modelfile", "line 2"),
        ("FROM x\nPARAMETER top_k 5 # few", "Modelfile", "top_k must be"),
        ("", "Modelfile", "no instruction"),
        (b"FROM Zo\xeb", "Modelfile", "UTF-8"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, content, name, cause):
    with pytest.raises(gs.ParameterError, match=re.escape(cause)) as caught:
        read(content, name or "settings.json")
    assert (name or "settings.json") in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("name", "most"), [("a.json", MAX_FILE_BYTES), ("a.yaml", MAX_YAML_BYTES)])
def test_the_size_limit(read, name, most):
    assert read(b'{"top_k": 5}'.ljust(most), name, source="gpusample").top_k == 5
    with pytest.raises(gs.ParameterError, match=f"limit of {most} bytes"):
        read(b"{}".ljust(most + 1), name)


@pytest.mark.parametrize("path", [None, 3, b"a", "a\0", "absent.json", "."])
def test_what_is_no_file(path):
    with pytest.raises(gs.ParameterError) as caught:
        P.from_file(path)
    assert caught.value.name == "path"


def test_yaml_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(gs.GpuSampleError, match="yaml extra"):
        P.from_file(PRESETS / "webui.yaml")


@pytest.fixture
def sample(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("logits.npy", np.float32([1, 3, 2, 0]))

    def run(*arguments):
        status = main(["sample", "logits.npy", "--backend", "cpu", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, out and json.loads(out), err

    return run


@pytest.mark.parametrize("name", [name for name in MEANS if name != "sillytavern.json"])
def test_the_command_reads_each_file(sample, name):
    status, report, err = sample("--config", PRESETS / name, "--seed", 1)
    assert (status, P.from_dict(report["params"]), err) == (0, MEANS[name].replace(seed=1), "")


def test_the_command_takes_a_tokenizer_for_text(sample):
    status, _, err = sample("--config", PRESETS / "sillytavern.json")
    assert (status, err.endswith("add --tokenizer FILE\n")) == (2, True)
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a"], special_tokens=["<think>", "</think>"], show_progress=False)
    tokenizer.save("tokenizer.json")
    arguments = ("--config", PRESETS / "sillytavern.json", "--thinking-budget", 5)
    params = sample(*arguments, "--tokenizer", "tokenizer.json")[1]["params"]
    assert params["dry_breaker_ids"] == sorted(tokenizer.encode("\n:").ids)
    assert (params["thinking_start_ids"], params["thinking_end_ids"]) == ([0], [1])
    assert sample("--tokenizer", "logits.npy")[0] == 2


def test_the_command_warns_of_unknown_keys(sample, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(tavern(min_pp=0.1)))
    status, _, err = sample("--config", "a.json")
    assert (status, err) == (
        0,
        "gpusample: warning: a.json: 'min_pp' is not a known key; did you mean min_p?\n",
    )


def test_the_command_prints_the_logprobs_of_chosen_tokens(sample):
    logprob = 2 - np.log(np.exp([1, 3, 2, 0]).sum())
    assert sample("--logprob-token-ids", 2)[1]["id_logprobs"] == [[pytest.approx(logprob, abs=1e-4)]]


@pytest.mark.parametrize("name", MEANS)
def test_a_preset_takes_only_the_end_tokens_and_bans_of_the_model(name):
    args = _parser().parse_args(["generate", "--config", str(PRESETS / name)])
    of_the_model = {"stop_token_ids": [2], "bad_words_ids": [[3]]}
    params = options.params_from(args, options.read_config(args), P(top_k=7, **of_the_model), tokenize)
    assert params == MEANS[name].replace(**of_the_model)
