"""What release 0.1.0 offered must keep working. That release wrote data/; never regenerate it."""

import base64
import hashlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import surface
from models import SMOLLM2, require_model

import gpusample as gs
from gpusample.cli import main
from gpusample.parity.compare import golden_tokens

DATA = Path(__file__).with_name("data")
NAMES, FLAGS, GOLDEN_DIGESTS, PARAMETERS, SNAPSHOT = (
    json.loads((DATA / f"{name}.json").read_text())
    for name in ("names", "flags", "golden_digests", "parameters", "snapshot_v1")
)
NEEDS = {
    "gpusample.integrations.transformers": "transformers",
    "gpusample.integrations.llama_cpp": "llama_cpp",
}


def check_signature(released, present):
    """Every released call means the same: a new parameter is optional, and moves no positional one."""
    positional = [[each[0] for each in side if "POSITIONAL" in each[1]] for side in (released, present)]
    assert positional[1][: len(positional[0])] == positional[0]
    now = {name: (kind, default) for name, kind, default in present}
    for name, kind, default in released:
        assert name in now
        assert now[name][0] in (kind, "POSITIONAL_OR_KEYWORD")
        assert default in (None, now[name][1]) or (default == "any" and now[name][1])
        del now[name]
    assert all(default or kind.startswith("VAR") for kind, default in now.values())


@pytest.mark.parametrize("module", sorted({path.partition(":")[0] for path in NAMES}))
def test_every_name_is_there_and_takes_the_released_arguments(module):
    if module in NEEDS:
        pytest.importorskip(NEEDS[module])
    for path, released in NAMES.items():
        if path.partition(":")[0] == module:
            found = surface.resolve(path)
            if released is not None:
                check_signature(released, surface.parameters_of(found))


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1: 0,
        lambda a, b=2: 0,
        lambda a, b: 0,
        lambda a: 0,
        lambda a, *, b=1: 0,
        lambda a, b=1, *, c: 0,
    ],
)
def test_a_changed_signature_is_noticed(changed):
    released = surface.parameters_of(lambda a, b=1: 0)
    check_signature(released, surface.parameters_of(lambda a, b=1, c=2, *, d=3: 0))
    with pytest.raises(AssertionError):
        check_signature(released, surface.parameters_of(changed))


def test_values_and_attributes_that_programs_rely_on():
    flags = [gs.Status[name] for name in ("OK", "EMPTY", "NAN", "STOP", "FULL")]
    assert flags == [0, 1, 2, 4, 8]
    assert issubclass(gs.ParameterError, ValueError)
    assert all(issubclass(getattr(gs, name), gs.GpuSampleError) for name in gs.__all__ if "Error" in name)
    cpu = gs.devices()[-1]
    assert (cpu.label, cpu.backend, cpu.index, cpu.kind) == ("cpu:0", "cpu", 0, "cpu")
    assert (cpu.available, cpu.reason, cpu.name) == (True, None, gs.get_device("cpu").name)
    assert "NumPy" in cpu.driver
    memory = gs.Sampler(4, backend="cpu").memory()
    assert (memory.state, memory.scratch, memory.total, memory.host) == (0, 0, 0, 0)


def test_every_flag_is_there_and_takes_what_it_took():
    commands = surface.flags_by_command()
    for key, released in FLAGS.items():
        command, flag = key.split()
        present = commands[command][flag]
        assert (present["nargs"], present["default"]) == (released["nargs"], released["default"]), key
        assert present["required"] <= released["required"], key
        assert present["choices"] is None or set(released["choices"]) <= set(present["choices"]), key
    for command in {key.split()[0] for key in FLAGS}:
        added = [each for flag, each in commands[command].items() if f"{command} {flag}" not in FLAGS]
        assert not any(each["required"] for each in added)


def test_the_package_runs_as_a_program():
    printed = subprocess.check_output([sys.executable, "-m", "gpusample", "--version"], text=True)
    assert printed == f"gpusample {gs.__version__}\n"


def test_the_golden_tokens_are_the_released_ones():
    """The parity tests hold every backend to these."""
    digests = {
        name: hashlib.sha256(json.dumps(golden_tokens()[name]).encode()).hexdigest()[:16]
        for name in GOLDEN_DIGESTS
    }
    assert digests == GOLDEN_DIGESTS


def test_a_version_1_snapshot_goes_on_with_the_same_tokens(target):
    logits = np.array(SNAPSHOT["logits"], np.float32)
    with gs.Sampler(len(logits), **target) as sampler:
        sequence = sampler.restore(SNAPSHOT["snapshot"])
        assert sequence.snapshot() == SNAPSHOT["snapshot"]
        assert sequence.tokens == SNAPSHOT["snapshot"]["tokens"]
        drawn = [sampler.step(logits, [sequence]).tolist()[0] for _ in SNAPSHOT["next_tokens"]]
    assert drawn == SNAPSHOT["next_tokens"]


@pytest.mark.parametrize("name", PARAMETERS)
def test_saved_and_pickled_parameters_open_whole(name, backend):
    stored = PARAMETERS[name]
    saved = gs.SamplingParams.from_dict(stored["dict"])
    for text in stored["pickles"]:
        params = pickle.loads(base64.b64decode(text))
        assert (params, hash(params), repr(params)) == (saved, hash(saved), stored["repr"])
        assert params.to_dict().items() >= stored["dict"].items()
    assert params.for_choice(3).seed == stored["third_choice_seed"]
    logits = (np.arange(24 * 64) * 37 % 101 / 16).astype(np.float32).reshape(24, 64)
    with gs.Sampler(64, backend=backend) as sampler:
        sequence = sampler.add(params, [3, 4, 3])
        for row in logits:
            sampler.step(row, [sequence], unconditional=row[::-1].copy())
        assert sequence.tokens == stored["tokens"]


@pytest.mark.long
@pytest.mark.model
def test_generate_writes_the_released_64_tokens(backend, capsys):
    require_model(SMOLLM2)
    assert main(["generate", "--seed", "7", "--backend", backend, "--model-device", "cpu"]) == 0
    text, summary = capsys.readouterr()
    assert f"64 tokens, seed 7, sampled on {backend}" in summary
    assert text == (DATA / "generated.txt").read_text()


def test_a_subclass_of_the_parameters_may_add_attributes():
    class Noted(gs.SamplingParams):
        def __init__(self, **fields):
            super().__init__(**fields)
            self.note = "mine"

    noted = Noted(top_k=1)
    assert (noted.note, gs.sample([0.0, 1.0], noted, backend="cpu").tolist()) == ("mine", [1])
    for params, name in ((noted, "top_k"), (gs.SamplingParams(), "note")):
        with pytest.raises(AttributeError):
            setattr(params, name, 2)


def test_like_may_be_any_iterable():
    params = gs.SamplingParams(repetition_penalty=1.1)
    with gs.Sampler(2, backend="cpu") as sampler, sampler.batch(1, like={params: 0}, max_history=4) as batch:
        batch.assign([sampler.add(params)])
        assert sampler.step([-np.inf, 0.0], batch).tolist() == [1]
