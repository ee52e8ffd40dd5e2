import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, run_python

OFFLINE = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"


@pytest.fixture
def source():
    """Copy the project as git does where there are no symlinks: a link is a file with its path."""

    def links(folder, names):
        return [name for name in names if name == "__pycache__" or Path(folder, name).is_symlink()]

    Path("source").mkdir()
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore", "Makefile":
        shutil.copy(REPOSITORY / name, "source")
    for name in "lightning_tricks", "configs":
        shutil.copytree(REPOSITORY / name, Path("source", name), ignore=links)
    return Path("source").resolve()


def new_environment():
    venv.create("new")
    # It borrows the dependencies. Their folder's own .pth files, and so the checkout, stay out.
    (packages,) = Path("new").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def install(*args):
    run_python("-m", "pip", "--python=new/bin/python", "install", *OFFLINE, *args)


def command(line):
    result = subprocess.run(f"new/bin/lightning-tricks {line}".split(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    return result.stdout.decode()


def git_url(source):
    for line in "init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all":
        subprocess.run(["git", *line.split()], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.fixture(autouse=True)
def no_checkout_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_a_wheel_built_through_the_sdist_has_every_file(source):
    expected = files_in(source / "lightning_tricks")
    expected |= {f"configs/{name}" for name in files_in(source / "configs")}
    run_python("-m", "build", "--no-isolation", "--outdir=dist", source)
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {f"lightning_tricks/{name}" for name in expected}


def test_a_new_environment_runs_a_shipped_config(source):
    new_environment()
    install(git_url(source))
    shutil.rmtree(source)
    assert "val/accuracy" in command("fit -c nf_resnet/digits -c tricks/ema --trainer.max_steps=2")


def test_an_editable_install_finds_the_configs_of_its_checkout(source):
    new_environment()
    install("--editable", source)
    (source / "configs/tricks/added_later.yaml").write_text("{}")
    assert "added_later" in command("--help")


def write_wheel(name, version, needs=None):
    info = f"{name}-{version}.dist-info"
    described = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    if needs:
        described += f"Requires-Dist: {needs}\n"
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", described)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.mark.skipif(not shutil.which("make"), reason="There is no make.")
def test_make_install_keeps_a_torch_that_has_no_torchvision_yet(monkeypatch):
    """The packages are empty stand-ins, which depend on each other as the real ones do."""
    Path("wheels").mkdir()
    for torch, vision in ("2.6.0", "0.21.0"), ("2.9.0", "0.24.0"):
        write_wheel("torch", torch)
        write_wheel("torchvision", vision, f"torch=={torch}")
    write_wheel("project", "1", "torchvision>=0.21")
    Path("pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'copier'\nbackend-path = ['.']"
    )
    Path("copier.py").write_text(
        "import shutil\nbuild_wheel = lambda folder, *_, **__: "
        "shutil.copy('wheels/project-1-py3-none-any.whl', folder)[len(folder) + 1 :]"
    )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "wheels")
    subprocess.run([sys.executable, "-m", "venv", "new"], check=True)
    subprocess.run(["new/bin/pip", "install", "torch==2.6.0"], check=True)
    make = ["make", "--file", REPOSITORY / "Makefile", "install", "PYTHON=new/bin/python"]
    subprocess.run(make, check=True)
    installed = subprocess.check_output(["new/bin/pip", "freeze"], text=True).split()
    assert {"torch==2.6.0", "torchvision==0.21.0"} <= set(installed)
