"""Which Vulkan runtime runs, what it asks of a device, and the pipelines that both keep on disk."""

import dataclasses
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import open_vulkan

import gpusample as gs
from gpusample.backends.kernels import Kernel
from gpusample.backends.vulkan import binding, probe
from gpusample.backends.vulkan.binding import vk
from gpusample.backends.vulkan.device import list_devices, open_device
from gpusample.backends.vulkan.pipeline_cache import CachedPipeline
from gpusample.backends.vulkan.probe import SIZE_CONTROL, SubgroupControl
from gpusample.backends.vulkan.promises import Promises
from gpusample.backends.vulkan.spirv import FLOAT_CONTROLS, MAXIMAL_RECONVERGENCE, UNIFORM_CONTROL_FLOW
from gpusample.cli import main
from gpusample.cli.info import describe

pytestmark = pytest.mark.vulkan
RUNTIMES = [pytest.param("kompute", marks=pytest.mark.kompute), "direct"]
COPY = Kernel("copy", 256)
EVERY_MODE = (FLOAT_CONTROLS, MAXIMAL_RECONVERGENCE, UNIFORM_CONTROL_FLOW)


def assert_copies(device):
    queue = device.queue()
    buffer = queue.allocate(3)
    queue.write(buffer, 0, np.uint32([5, 6, 7]))
    assert queue.read(buffer, 1, 2).tolist() == [6, 7]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_environment_chooses_and_info_says_which(runtime):
    assert describe(open_vulkan(runtime).info).endswith(f"; {runtime} runtime)")


@pytest.mark.kompute
def test_kompute_runs_if_it_is_installed():
    assert open_vulkan("").info.runtime == "kompute"


def test_another_name_is_refused_before_any_driver_starts(monkeypatch, capsys):
    monkeypatch.setenv("GPUSAMPLE_VULKAN", "Direct")
    monkeypatch.setattr(vk, "function", None)
    assert main(["info"]) == 2
    assert "GPUSAMPLE_VULKAN must be kompute or direct, not 'Direct'" in capsys.readouterr().err


@pytest.mark.parametrize(("asked", "remedy"), [("", "setup vulkan"), ("direct", "unset GPUSAMPLE_VULKAN")])
def test_without_kompute_vulkan_runs_and_refuses_only_what_needs_it(asked, remedy, monkeypatch):
    monkeypatch.setitem(sys.modules, "kp", None)
    device = open_vulkan(asked)
    assert_copies(device)
    monkeypatch.setenv("GPUSAMPLE_VULKAN", asked)
    for name, call in {
        "`manager`": lambda: device.manager,
        "`view`": lambda: device.view(object(), (1,), "float32"),
        "a kp.Manager": lambda: open_device(list_devices()[device.info.index], object()),
    }.items():
        with pytest.raises(gs.BackendUnavailableError, match=f"{name} needs Kompute.*{remedy}"):
            call()


@pytest.mark.kompute
def test_our_first_build_of_kompute_still_serves(monkeypatch):
    for added_since in ("chained_manager", "chained_algorithm"):
        monkeypatch.delattr(importlib.import_module("kp"), added_since)
    assert_copies(open_vulkan("kompute"))


def test_macos_is_searched_where_its_installers_put_the_loader(monkeypatch):
    load, real, tried = binding.ctypes.CDLL, binding.loader_places(sys.platform)[0], []

    def only_homebrew(place):
        tried.append(place.removesuffix("libvulkan.1.dylib"))
        return load(real if place.startswith("/opt/homebrew/") else place + ".absent")

    monkeypatch.setenv("VULKAN_SDK", "/sdk/macOS")
    monkeypatch.setattr(binding, "sys", SimpleNamespace(platform="darwin", path=sys.path))
    monkeypatch.setattr(binding, "ctypes", SimpleNamespace(CDLL=only_homebrew))
    assert binding.Binding().get("EnumerateInstanceVersion", "uint32_t") >> 22 == 1
    assert tried == ["", "/sdk/macOS/lib/", "/usr/local/lib/", "/opt/homebrew/lib/"]


def test_a_users_module_named_vulkan_does_not_hide_the_binding(monkeypatch, tmp_path):
    (tmp_path / "vulkan.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert binding.Binding().NOT_READY == 1


def card(**properties):
    return dataclasses.replace(probe.probe()[0], **{"vendor_id": 0, "modes": EVERY_MODE} | properties)


def chained(promises):
    """Each structure's type, and its first flag."""
    head, found = promises.device_chain(), []
    link = vk.ffi.cast("VkPhysicalDeviceSubgroupSizeControlFeatures *", head)
    while link:
        found.append((link.sType, link.subgroupSizeControl))
        link = vk.ffi.cast(vk.ffi.typeof(link), link.pNext)
    return found


@pytest.mark.parametrize(
    ("usual_size", "control", "workgroup", "asked"),
    [
        pytest.param(64, SubgroupControl((32, 64), 2**32 - 1, True), 1024, (32, True), id="RDNA"),
        pytest.param(64, SubgroupControl(None, 2**32 - 1, True), 256, (0, True), id="GCN"),
        pytest.param(32, SubgroupControl((8, 32), 64, True), 1024, (32, True), id="Intel"),
        pytest.param(16, SubgroupControl((16, 16), 32, True), 512, (16, True), id="narrow"),
        pytest.param(16, SubgroupControl((16, 16), 32, True), 1024, (0, True), id="too many subgroups"),
        pytest.param(128, SubgroupControl((64, 128), 16, False), 256, (64, False), id="wide"),
        pytest.param(128, SubgroupControl(None, 0, True), 64, (0, False), id="less than one subgroup"),
        pytest.param(32, SubgroupControl(), 256, (0, False), id="no extension"),
    ],
)
def test_a_pipeline_asks_only_for_subgroups_that_vulkan_allows(usual_size, control, workgroup, asked):
    promises = Promises.of(card(subgroup_size=usual_size, subgroup_control=control))
    assert promises.subgroups(workgroup) == asked
    assert (SIZE_CONTROL in promises.extensions()) == (control != SubgroupControl())


@pytest.mark.parametrize("offered", [EVERY_MODE[1:], EVERY_MODE[2:]])
def test_the_stronger_reconvergence_is_enabled(offered):
    promises = Promises.of(card(modes=offered, subgroup_control=SubgroupControl((32, 64), 32, True)))
    assert promises.modes == offered[:1]
    assert promises.extensions() == [offered[0].extension, SIZE_CONTROL]
    size_control = vk.STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES
    assert chained(promises) == [(offered[0].feature, 1), (size_control, 1)]


def test_nvidia_is_asked_for_float_controls_alone():
    promises = Promises.of(card(vendor_id=0x10DE, subgroup_control=SubgroupControl((32, 32), 2**21, True)))
    assert (promises.extensions(), chained(promises)) == ([FLOAT_CONTROLS.extension], [])
    assert promises.subgroups(256) == (0, False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gpusample" / "pipelines"


def given_to_the_driver(runtime, kernel=COPY, **changes):
    """The cached bytes, when a newly opened device compiles the kernel."""
    device, given = open_vulkan(runtime), []
    manager, compile_it = device._manager, device._manager._compile
    manager._physical = dataclasses.replace(manager._physical, **changes)
    manager._compile = lambda source, cached: given.append(cached) or compile_it(source, cached)
    device.compile([kernel])
    assert_copies(device)
    return given[0]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_pipeline_is_kept_for_the_driver_that_made_it(runtime, cache):
    assert given_to_the_driver(runtime) == b""
    kept = given_to_the_driver(runtime)
    assert kept[16:32].hex() in open_vulkan(runtime)._manager._physical.compiler  # Vulkan's header
    assert given_to_the_driver(runtime, compiler="a newer one") == b""
    assert len(list(cache.iterdir())) == 1
    assert given_to_the_driver(runtime, COPY._replace(workgroup_size=128), compiler="a newer one") == b""


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[::-1],
    ],
)
def test_a_damaged_pipeline_never_reaches_the_driver_and_is_replaced(damage, cache):
    given_to_the_driver("direct")
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert given_to_the_driver("direct") == b""
    assert given_to_the_driver("direct") != b""


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    """Files are in the way, since permissions do not stop root."""
    given_to_the_driver("direct")
    (file,) = cache.iterdir()
    file.unlink()
    file.mkdir()
    assert given_to_the_driver("direct") == b""
    assert list(cache.iterdir()) == [file]
    file.rmdir()
    cache.rmdir()
    cache.touch()
    assert given_to_the_driver("direct") == b""


def test_writers_at_once_leave_one_whole_file(cache):
    versions = [bytes([index]) * 200_000 for index in range(4)]

    def write_and_read(data):
        file = CachedPipeline("one name", b"one origin")
        file.write(data)
        return file.read() in versions

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, versions * 25))
    assert len(list(cache.iterdir())) == 1
