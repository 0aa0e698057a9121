"""An explanation's table and picture, and `gpusample explain`."""

import io
import os
import re
import subprocess
import sys
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
from models import SMOLLM2, require_model

import gpusample as gs
from gpusample import SamplingParams as P
from gpusample.cli import main

matplotlib = pytest.importorskip("matplotlib")
tokenizers = pytest.importorskip("tokenizers")

# A token, as the table shows it, and as the picture does if that differs.
AWKWARD = [
    ("\n", r"'\n'", None),
    ("\x1b[2J\x00", r"'\x1b[2J\x00'", None),
    ("$\\frac{$", r"'$\\frac{$'", None),
    ("$x^2$", "'$x^2$'", None),
    ("<b>&%_", "'<b>&%_'", None),
    ("\u202eé", r"'\u202eé'", None),
    ("漢", "'漢'", r"'\u6f22'"),
    ("<0xE2>", r"b'\xe2'", None),
    ("=" * 300, repr("=" * 300), "'" + "=" * 26 + "…"),
]


@pytest.fixture(scope="module")
def awkward():
    ids = {text: token for token, (text, *_) in enumerate(AWKWARD)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    return tokenizer


def texts_of(figure):
    """As a saved picture has them."""
    saved = io.BytesIO()
    with warnings.catch_warnings(action="error"), matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(saved, format="svg")
    return [each.text for each in ElementTree.fromstring(saved.getvalue()).iterfind(".//{*}text")]


def test_the_table():
    explanation = gs.explain(
        np.log([0.25, 0.5, 0.2499, 0.0001]), P(bad_words_ids=[[0]], top_k=2, top_p=0.5, seed=3)
    )
    assert str(explanation).splitlines() == [
        "Token 1 at position 0, seed 3",
        "",
        "stage          survivors   mass  entropy",
        "logits                 4  1.000    1.041",
        "bad_words_ids          3  0.750    0.638",
        "top_k                  2  0.750    0.636",
        "top_p                  1  0.500    0.000",
        "",
        "token  model p  final p  outcome",
        "    1    0.500    1.000  drawn",
        "    0    0.250    0.000  dropped by bad_words_ids",
        "    2    0.250    0.000  dropped by top_p",
        "    3    1e-04    0.000  dropped by top_k",
    ]


def test_an_unlikely_token_is_shown_if_it_is_drawn():
    explanation = gs.explain(np.linspace(1, 0, 500), P(seed=1), vocab_start=10)
    assert explanation.token > 30
    assert re.fullmatch(rf" *{explanation.token} .* drawn", str(explanation).splitlines()[-1])


def test_text_stays_text(awkward):
    explanation = gs.explain(-np.arange(len(AWKWARD) + 1), P(forced_ids={0: 2}, seed=1))  # one has no text
    lines = explanation.table(awkward).split("\n")
    assert all(line.isprintable() for line in lines)
    assert all(
        line.endswith(f"  {shown}") for line, (_, shown, _) in zip(lines[-10:-1], AWKWARD, strict=True)
    )
    texts = texts_of(explanation.plot(gs.Vocabulary.from_tokenizer(awkward)))
    assert {pictured or shown for _, shown, pictured in AWKWARD} | {"9"} <= set(texts)
    assert r"Token 2 '$\\frac{$' at position 0, seed 1" in texts


def test_the_bars_are_the_probabilities_on_one_scale():
    logits, params = np.log([0.1, 0.6, 0.3]), P(repetition_penalty=1.5, temperature=0.5, top_k=2)
    figure = gs.explain(logits, params).plot()
    assert [axes.get_title("left") for axes in figure.axes] == [
        "logits",
        "repetition_penalty",
        "temperature",
        "top_k",
    ]
    bars = [[bar.get_width() for bar in axes.patches] for axes in figure.axes]
    wanted = [[0.6, 0.3, 0.1], [0.6, 0.3, 0.1], np.array([36, 9, 1]) / 46, [0.8, 0.2, 0]]
    np.testing.assert_allclose(bars, wanted, atol=1e-6)
    assert texts_of(figure).count("dropped") == 1
    assert np.ptp([axes.get_position().width / axes.get_xlim()[1] for axes in figure.axes]) < 1e-6


def test_an_empty_row_has_a_picture():
    texts = texts_of(gs.explain([np.nan, -np.inf], P(seed=1)).plot())
    assert "No token at position 0, seed 1, EMPTY, NAN" in texts


def test_without_matplotlib_only_the_picture_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    explanation = gs.explain([1, 2], P())
    assert "drawn" in str(explanation)
    with pytest.raises(gs.GpuSampleError, match="plot extra"):
        explanation.plot()
    assert main(["explain", "Hi", "--model", "/absent", "--plot", "step.png"]) == 1
    assert "plot extra" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Hi", "--plot", "step"], "--plot"),
        (["Hi", "--plot", "step.txt"], "--plot"),
        (["Hi", "--plot", "absent/step.png"], "absent"),
        (["Hi", "--top-p", "2"], "top_p"),
        (["Hi", "--backend", "nonsense"], "backend"),
        (["Hi", "--banned-strings", "a"], "banned_strings"),
        (["Hi", "--logprobs", "0"], "logprobs"),
        ([""], "prompt"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_loads(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["explain", *arguments, "--model", "/absent"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


@pytest.mark.long
@pytest.mark.model
@pytest.mark.parametrize("form", [[], ["--raw"]])
def test_the_command_explains_the_first_token_of_generate(form, capsys, tmp_path):
    require_model(SMOLLM2)
    arguments = [
        "Name a cat: Tom, Tom,",
        *form,
        "--temperature",
        "3",
        "--repetition-penalty",
        "2",
        "--seed",
        "5",
    ]
    assert main(["generate", *arguments, "--max-tokens", "1", "--backend", "cpu"]) == 0
    first = capsys.readouterr().out.removesuffix("\n")
    assert main(["explain", *arguments, "--plot", str(tmp_path / "step.PNG")]) == 0
    out = capsys.readouterr().out
    assert re.match(rf"Token \d+ {re.escape(repr(first))} at position 0, seed 5\n", out)
    assert re.search(r"^repetition_penalty +49,152 ", out, re.MULTILINE)
    assert (tmp_path / "step.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
@pytest.mark.model
def test_the_command_takes_words_and_writes_to_an_ascii_terminal():
    (token,) = (
        pytest.importorskip("transformers").AutoTokenizer.from_pretrained(require_model(SMOLLM2)).encode("é")
    )
    command = [sys.executable, "-m", "gpusample", "explain", "Hi", "--logit-bias", f"{token}=99"]
    command += ["--bad-words", "Hello"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True
    )
    assert re.search(rb"dropped by bad_words_ids +'Hello'", done.stdout)
    assert done.stdout.startswith(rb"Token %d '\xe9' " % token)
