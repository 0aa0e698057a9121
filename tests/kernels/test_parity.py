"""The parity cases, one test each, and `gpusample check`, which runs them for users."""

import dataclasses
import json
import shlex
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from conftest import require
from support import CPU, assert_same, random_logits

import gpusample as gs
from gpusample import parity
from gpusample.backends.kernels import signature
from gpusample.backends.vulkan import manager
from gpusample.cli import main
from gpusample.codegen.files import compile_glsl
from gpusample.codegen.rendering import render
from gpusample.parity.compare import golden_tokens
from gpusample.parity.filters import ASSORTED
from gpusample.parity.trial import seeded
from gpusample.rules import noise

SMALL = "shapes/width-33"

# Changes one bit of a Philox multiplier in the draw and the self-test, and runs the command line.
WRONG_KERNEL = """
import struct, sys
from gpusample.backends import kernels
from gpusample.engine.variants import SHORTCUTS
from gpusample.rules.noise import MULTIPLIERS

def spoiled(read, spell):
    def wrong(kernel):
        right = read(kernel)
        if getattr(kernel, "name", kernel) not in (*SHORTCUTS, "general", "selftest"):
            return right
        assert spell(MULTIPLIERS[0]) in right
        return right.replace(spell(MULTIPLIERS[0]), spell(MULTIPLIERS[0] ^ 2))
    return wrong

kernels.spirv = spoiled(kernels.spirv, struct.Struct("<I").pack)
kernels.cuda_source = spoiled(kernels.cuda_source, str)
if sys.argv[1] == "unproved":
    from gpusample.engine import selftest
    selftest.prove = lambda device: None

from gpusample.cli import main
sys.exit(main(sys.argv[2:]))
"""


@cache
def reference(name):
    return parity.run_reference(parity.CASES[name])


@pytest.mark.parametrize("name", parity.CASES)
def test_case(name, target):
    records = parity.run(parity.CASES[name], **target)
    difference = parity.first_difference(records, reference(name)) or parity.golden_difference(name, records)
    if difference:
        pytest.fail(str(difference), pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["filters/logprobs", "histories/batch", "histories/verify-mixed", "steering/verify-forced"]
)
def test_cuda_without_overlapping_launches(name, pretend):
    """As on every card before Hopper."""
    pretend(require("cuda"), "overlaps_launches", False)
    assert parity.first_difference(parity.run(parity.CASES[name], "cuda"), reference(name)) is None


@pytest.mark.vulkan
def test_the_cases_of_variants_reach_every_one(launched):
    for name in parity.CASES:
        if name.startswith("variants/"):
            parity.run(parity.CASES[name], "vulkan", "select")
    for name in ("prepare", "bounded", "race", "chain", "long_pass", "general", "logprobs"):
        assert {each.variant for each in launched if each.name == name} == set(signature(name).variants), name


@pytest.mark.long
@pytest.mark.vulkan
@pytest.mark.skipif(not shutil.which("glslangValidator"), reason="needs glslang-tools")
def test_a_wide_subgroup_serves_as_several(pretend, tmp_path):
    """As AMD's 64 lanes do. No tested device has more than 32, so here the limit is 4."""
    device, logits = require("vulkan"), random_logits(0, len(ASSORTED), 5003)

    def narrowed(kernel):
        head, tail = render(kernel.name).glsl.split("MOST_LANES 32u")
        module = tmp_path / f"{kernel.name} {kernel.variant}"
        compile_glsl(f"{head}MOST_LANES 4u{tail}", kernel.variant, module)
        return module.read_bytes()

    pretend(manager, "spirv", narrowed)
    pretend(device, "_compiled", {})
    params = seeded(ASSORTED)
    assert_same(gs.sample(logits, params, backend=device, plan="select"), gs.sample(logits, params, **CPU))


def test_every_case_and_no_other_has_golden_tokens():
    assert list(golden_tokens()) == list(parity.CASES), "run python -m gpusample.parity"


def test_one_bit_of_any_field_is_a_difference():
    records, fields = parity.run(parity.CASES[SMALL], "cpu"), set()
    for record in records:
        for field, values in record.fields.items():
            values.view(np.uint32)[-1] ^= 1
            assert parity.first_difference(records, reference(SMALL)).place.startswith(f"{field}[")
            values.view(np.uint32)[-1] ^= 1
            fields.add(field)
    assert parity.first_difference(records, reference(SMALL)) is None
    assert fields == {
        "tokens",
        "status",
        "logprobs",
        "ranks",
        "top_ids",
        "top_logprobs",
        "probs",
        "filter_logits",
    }


def test_check_reports_device_and_driver(backend, capsys):
    info, command = gs.get_device(backend).info, ["check", "--backend", backend, "--case", SMALL]
    assert main(command) == 0
    table, progress = capsys.readouterr()
    assert info.name in table
    assert info.driver in table
    assert SMALL in progress

    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    results = [each for each in report["results"] if each["backend"] == info.label]
    assert report["ok"]
    assert [each["plan"] for each in results] == (["auto"] if backend == "cpu" else ["select", "sort"])
    assert {(each["device"], each["driver"], each["passed"]) for each in results} == {
        (info.name, info.driver, 1)
    }


def test_check_covers_every_device_by_default(capsys):
    main(["check", "--case", SMALL, "--json"])
    report, found = json.loads(capsys.readouterr().out), gs.devices()
    assert {each["backend"] for each in report["results"]} == {info.label for info in found if info.available}
    assert [each["reason"] for each in report["unavailable"]] == [
        info.reason for info in found if info.reason
    ]


def test_a_whole_check_compiles_ahead_for_hardware(gpu_backend, monkeypatch):
    device, warmed = gs.get_device(gpu_backend), []
    monkeypatch.setattr(parity, "CASES", {SMALL: parity.CASES[SMALL]})
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, kind="discrete"))
    monkeypatch.setattr(gs.Sampler, "warm_up", lambda sampler: warmed.append(sampler.device))
    assert main(["check", "--backend", gpu_backend, "--plan", "select"]) == 0
    assert warmed == [device]


def test_check_refuses_an_unknown_case(capsys):
    assert main(["check", "--case", "filter"]) == 2
    assert "filters" in capsys.readouterr().err


def test_golden_tokens_catch_a_changed_reference(monkeypatch, capsys):
    monkeypatch.setattr(noise, "KEY_STEPS", noise.KEY_STEPS[::-1])
    assert main(["check", "--backend", "cpu", "--case", "known", "--case", SMALL]) == 1
    printed = capsys.readouterr().out
    assert "the golden" in printed
    assert SMALL in printed
    reproducer = printed.split("To see it again: gpusample ")[1].splitlines()[0]
    assert main(shlex.split(reproducer)) == 1


def check_wrong_kernel(opening, backend):
    arguments = ["check", "--backend", backend, "--plan", "select", "--case", SMALL, "--json"]
    command = [sys.executable, "-c", WRONG_KERNEL, opening, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.long
def test_check_catches_a_wrong_kernel(gpu_backend):
    child = check_wrong_kernel("unproved", gpu_backend)
    assert (child.returncode, "Traceback" in child.stderr) == (1, False), child.stderr
    report = json.loads(child.stdout)
    gpu, cpu = report["results"]
    assert (report["ok"], gpu["passed"], cpu["passed"]) == (False, 0, 1)
    assert "tokens[" in gpu["failures"][0]["problem"]
    assert gpu["failures"][0]["reproduce"].endswith(f"--plan select --case {SMALL}")


def test_a_wrong_kernel_is_refused_when_the_device_opens(gpu_backend):
    child = check_wrong_kernel("proved", gpu_backend)
    assert (child.returncode, child.stdout, "Traceback" in child.stderr) == (1, "", False), child.stderr
    assert gs.get_device(gpu_backend).name in child.stderr
