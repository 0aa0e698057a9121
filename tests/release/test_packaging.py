"""The distributions hold every file, and work when installed away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = {
    "gpusample": "gpusample",
    "backends": "gpusample/backends",
    "shaders": "gpusample/shaders",
    "templates": "gpusample/templates",
}


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def find_pythons():
    """The interpreters on PATH and under pyenv, by minor version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    folders = [*pyenv.glob("versions/*/bin"), *map(Path, os.get_exec_path())]
    found = {sys.version_info.minor: Path(sys.executable)}
    for folder in folders:
        for path in folder.glob("python3.*"):
            name = re.fullmatch(r"python3\.(\d+)", path.name)
            if name and folder.name != "shims":  # A pyenv shim runs only while its version is selected.
                found.setdefault(int(name[1]), path)
    return found


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the sources, so that nothing left by an earlier build can fill a gap."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in SOURCE_FOLDERS:
        shutil.copytree(
            ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ROOT.iterdir():
        if file.is_file() and not file.name.startswith("."):
            shutil.copy(file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built from the sdist."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, checkout, cwd=dist)
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(checkout):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=checkout)
    run("git", "add", "--", ".", ":!*.egg-info", cwd=checkout)
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=checkout)
    return f"git+{checkout.as_uri()}"


def install_and_use(python, distribution, folder):
    run(python, "-m", "venv", "env", cwd=folder)
    programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    run(programs / "pip", "install", distribution, cwd=folder)
    location = run(programs / "python", "-c", "import gpusample; print(gpusample.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(folder)

    assert "cpu" in run(programs / "gpusample", "demo", cwd=folder).lower()
    assert "direct runtime" in run(programs / "gpusample", "info", cwd=folder)
    run(programs / "gpusample", "setup", "vulkan", cwd=folder)
    assert "+gpusample" in run(programs / "python", "-c", "import kp; print(kp.__version__)", cwd=folder)
    run(programs / "python", "-c", "import gpusample; gpusample.get_device('vulkan')", cwd=folder)
    assert "vulkan" in run(programs / "gpusample", "demo", cwd=folder).lower()
    assert "vulkan" in run(programs / "gpusample", "check", cwd=folder).lower()


@pytest.mark.long
def test_the_wheel_holds_every_source_file_under_one_name(checkout, wheel):
    expected = {
        f"{package}/{(Path(parent) / name).relative_to(checkout / folder).as_posix()}"
        for folder, package in SOURCE_FOLDERS.items()
        for parent, _, names in os.walk(checkout / folder)
        for name in names
        if not name.endswith(".md")
    }
    with zipfile.ZipFile(wheel) as archive:
        shipped = {
            name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith(".md")
        }
    assert shipped == expected


@pytest.mark.long
def test_the_wheel_works_outside_the_checkout(wheel, tmp_path):
    install_and_use(sys.executable, wheel, tmp_path)


@pytest.mark.long
def test_a_clone_with_no_links_and_crlf_installs_and_runs(git_url, tmp_path):
    clone, programs = tmp_path / "clone", tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    as_on_windows = ["-c", "core.symlinks=false", "-c", "core.autocrlf=true"]
    run("git", "clone", *as_on_windows, git_url.removeprefix("git+"), clone, cwd=tmp_path)
    assert (clone / "gpusample" / "backends").is_file()
    assert b"\r\n" in (clone / "shaders" / "prepare.cu").read_bytes()
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run(programs / "pip", "install", clone, cwd=tmp_path)

    program = """
import gpusample as gs
from gpusample.backends.kernels import cuda_source
from gpusample.codegen.rendering import KERNELS
print(gs.sample([0, 99, 1], backend="cpu").tolist(), [cuda_source(name) for name in KERNELS])
"""
    expected = run(sys.executable, "-c", program, cwd=ROOT)
    for folder in (tmp_path, clone):  # in the clone, Python finds its sources ahead of what was installed
        assert run(programs / "python", "-c", program, cwd=folder) == expected


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["wheel", "git_url"])
@pytest.mark.parametrize("version", ["oldest", "newest"])
def test_each_distribution_works_on_the_oldest_and_newest_python(version, distribution, request, tmp_path):
    pythons = find_pythons()
    minor = 11 if version == "oldest" else max(pythons)
    if minor not in pythons:
        pytest.skip(f"Python 3.{minor} is not installed")
    install_and_use(pythons[minor], request.getfixturevalue(distribution), tmp_path)


@pytest.mark.long
def test_the_wheel_serves_a_model(wheel, tmp_path):
    """The extra's libraries are this environment's, since llama.cpp takes minutes to compile."""
    pytest.importorskip("llama_cpp")
    from integrations.serving import serving

    from benchmarks.engines.llama_cpp import write_random_model

    site, model = tmp_path / "site", tmp_path / "random.gguf"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    (metadata,) = site.glob("*.dist-info/METADATA")
    assert re.search(r'Requires-Dist: llama-cpp-python\[server\].*extra == "serve"', metadata.read_text())
    where = run(sys.executable, "-c", "import gpusample; print(gpusample.__file__)", cwd=site)
    assert Path(where.strip()).is_relative_to(site)

    write_random_model(model, 2000, width=64, layers=1)
    with serving(model, package_folder=site) as server:
        body = {"grammar": "root ::= [0-9]{6}", "dry_multiplier": 0.8}
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.client.chat.completions.create(model="", messages=messages, extra_body=body)
    assert re.fullmatch(r"\d{6}", reply.choices[0].message.content)
