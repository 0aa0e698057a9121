"""The CUDA backend's decisions, with a stand-in for the driver."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import CHAT, CPU, assert_same, random_logits

import gpusample as gs
from gpusample.backends.base import Device, DeviceInfo
from gpusample.backends.cuda import device as cuda_device
from gpusample.backends.cuda import results
from gpusample.backends.cuda.context import Context
from gpusample.backends.cuda.memory import Mirror

INFO = DeviceInfo("cuda", 0, "A card", "discrete", "CUDA 13.0")
DONE, NOT_READY, ILLEGAL_ADDRESS, JOINS_A_CAPTURE = 0, 600, 700, 906


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ("580.178.04, 9.0", "cuda13"),
        ("580.65.06, 7.5", "cuda13"),
        ("590.44, 12.0", "cuda13"),
        ("580.65.06, 7.0", "cuda12"),
        ("580.65.06, 8.6\n580.65.06, 6.1", "cuda12"),
        ("575.57.08, 8.9", "cuda12"),
        (None, ""),
    ],
)
def test_the_extra_suits_the_driver_and_every_card(cards, extra, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho '{cards}'" if cards else "#!/bin/sh\necho No devices; exit 6")
    tool.chmod(0o755)
    script, path = Path(__file__).parents[2] / "scripts/cuda-extra", f"{tmp_path}:{os.environ['PATH']}"
    done = subprocess.run([script], env={"PATH": path}, capture_output=True, text=True)
    assert (done.stdout.strip(), done.returncode == 0) == (extra, bool(cards))


@pytest.mark.parametrize(
    ("card", "cuda", "remedy"),
    [
        ((6, 1), 13, "install the cuda12 extra"),
        ((7, 0), 13, "install the cuda12 extra"),
        ((3, 7), 12, "; use the vulkan backend"),
        ((7, 5), 13, None),
        ((5, 0), 12, None),
    ],
)
def test_a_card_too_old_for_the_compiler_is_refused_in_one_line(card, cuda, remedy, monkeypatch):
    nvrtc = SimpleNamespace(
        getSupportedArchs=lambda: ({12: 50, 13: 75}[cuda], 90), getVersion=lambda: (cuda, 0)
    )
    runtime = SimpleNamespace(getDeviceProperties=lambda _: {"major": card[0], "minor": card[1]})
    cupy = SimpleNamespace(cuda=SimpleNamespace(nvrtc=nvrtc, runtime=runtime))
    monkeypatch.setattr(cuda_device, "_cupy", lambda: cupy)
    monkeypatch.setattr(cuda_device, "CudaDevice", lambda *_: "opened")
    if remedy is None:
        assert cuda_device.open_device(INFO) == "opened"
    else:
        one_line = rf"\A.*compute capability {card[0]}\.{card[1]}.*{remedy}.*\Z"
        with pytest.raises(gs.BackendUnavailableError, match=one_line):
            cuda_device.open_device(INFO)


class HeldLaunch:
    """A step that the driver holds back until its stream is asked about, as on Windows."""

    def __init__(self, status=NOT_READY, writes=True, capture=(0, DONE)):
        self.status, self.writes, self.capture, self.queries = status, writes, capture, 0
        self.words = np.zeros(3, np.int32)
        context = self.context = object.__new__(Context)
        context.device, context.handle = Device(INFO), 1
        context.driver = SimpleNamespace(ctxGetCurrent=lambda: 1, CUDADriverError=RuntimeError)
        context.library = self
        mirror = Mirror(SimpleNamespace(words=self.words, address=0), [0])
        output = results.DeviceOutput(context, SimpleNamespace(rows=1), None, 0, None, mirror, 3, (7, None))
        self.result = gs.Result(output)

    def run(self):
        self.words[:] = 42, 0, 1

    def cuStreamQuery(self, stream):  # noqa: N802
        assert stream == 7
        self.queries += 1
        if self.writes:
            self.run()
        return self.status

    def cuStreamIsCapturing(self, stream, capturing):  # noqa: N802
        capturing._obj.value, status = self.capture
        return status

    def __getattr__(self, name):
        return lambda *_: DONE


def test_asking_whether_a_result_is_ready_sends_its_launches_off():
    launch = HeldLaunch()
    assert launch.result.ready()
    assert launch.result.tolist() == [42]


def test_a_result_that_is_on_its_way_is_not_ready():
    assert not HeldLaunch(writes=False).result.ready()


def test_a_result_that_has_arrived_costs_no_call_of_the_driver():
    launch = HeldLaunch()
    launch.run()
    assert (launch.result.ready(), launch.result.tolist(), launch.queries) == (True, [42], 0)


@pytest.mark.parametrize("read", ["ready", "tolist"])
@pytest.mark.parametrize(("status", "message"), [(ILLEGAL_ADDRESS, "failed: 700"), (DONE, "without writing")])
def test_a_result_that_will_never_come_raises(read, status, message):
    with pytest.raises(gs.DeviceError, match=message):
        getattr(HeldLaunch(status, writes=False).result, read)()


@pytest.mark.parametrize("capture", [(1, DONE), (0, JOINS_A_CAPTURE)])
def test_ready_leaves_a_capture_alone(capture):
    launch = HeldLaunch(capture=capture)
    assert (launch.result.ready(), launch.queries) == (False, 0)


def test_ready_leaves_the_driver_alone_in_a_forked_child():
    launch = HeldLaunch()
    launch.context.device.abandon()
    with pytest.raises(gs.DeviceError, match="forked"):
        launch.result.ready()
    assert launch.queries == 0


def test_tensors_of_rocm_go_through_the_host(monkeypatch):
    torch = pytest.importorskip("torch")

    class OnRocm(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    logits = random_logits(0, 2, 40)
    result = gs.sample(torch.from_numpy(logits).as_subclass(OnRocm), CHAT)
    assert isinstance(result.tokens, torch.Tensor)
    assert_same(result, gs.sample(logits, CHAT, **CPU))
