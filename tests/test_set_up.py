"""Getting started: the installer, what each kind of reader installs, and the lessons in Colab."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from course import colab
from course.chapters import all_units
from course.homework.starter import starter
from course.phases import ROOT, all_phases, find_phase
from course.requirements import name_of
from scripts import install

each_phase = pytest.mark.parametrize("phase", all_phases()[:-1], ids=lambda phase: phase.name)
LINUX, WINDOWS = ("linux", "x86_64", "2.36", (3, 11)), ("win32", "win-amd64", "", (3, 13))


@pytest.fixture
def pip(monkeypatch):
    """The installer's calls of pip, on a Linux machine with no card. None of them is made."""
    calls = []
    monkeypatch.setattr(install, "this_machine", lambda: LINUX)
    monkeypatch.setattr(install, "has_nvidia_card", lambda: False)
    monkeypatch.setattr(install, "pip_install", lambda *words, **_: calls.append(words) or 0)
    return calls


@pytest.mark.parametrize(
    "machine, cause",
    [
        (("darwin", "x86_64", "15.1", (3, 12)), "Intel Macs"),
        (("darwin", "arm64", "13.6.1", (3, 12)), "macOS 13.6.1"),
        (("win32", "win-arm64", "", (3, 12)), "win-arm64"),
        (("linux", "x86_64", "2.36", (3, 15)), "Python 3.15"),
        (("darwin", "arm64", "15.1", (3, 9)), "Python 3.9"),
        (("linux", "x86_64", "", (3, 12)), "glibc"),
    ],
)
def test_a_machine_with_no_torch_wheel_is_told_in_one_line(
    machine, cause, pip, monkeypatch, capsys
):
    monkeypatch.setattr(install, "this_machine", lambda: machine)
    assert (install.main([]), pip) == (1, [])
    (line,) = capsys.readouterr().err.splitlines()
    assert "no wheel" in line and cause in line


@pytest.mark.parametrize("machine", [WINDOWS, ("darwin", "arm64", "26.0", (3, 14)), LINUX])
def test_a_mac_windows_or_a_card_takes_torch_from_pypi(machine, pip, monkeypatch):
    monkeypatch.setattr(install, "this_machine", lambda: machine)
    monkeypatch.setattr(install, "has_nvidia_card", lambda: machine == LINUX)
    assert (install.main([]), pip) == (0, [("-r", str(ROOT / "requirements.txt"))])


@pytest.mark.parametrize("file", ["requirements.txt", "requirements-dev.txt"])
def test_linux_with_no_card_takes_the_cpu_build_first(file, pip):
    assert install.main([str(ROOT / file)]) == 0
    cpu, rest = pip
    assert cpu[0].startswith("torch==") and install.CPU_INDEX in cpu and rest[0] == "-r"


def test_the_installer_carries_on_if_the_cpu_build_is_out_of_reach(pip, monkeypatch, capsys):
    monkeypatch.setattr(install, "pip_install", lambda *w, **_: pip.append(w) or w[0] != "-r")
    assert install.main([]) == 0 and pip[-1][0] == "-r"
    assert "out of reach" in capsys.readouterr().out


@pytest.mark.parametrize("depth, status", [(97, 0), (98, 1)])
def test_windows_is_told_if_its_folder_is_too_deep(depth, status, pip, monkeypatch, capsys):
    monkeypatch.setattr(install, "long_paths_work", lambda: False)
    site = "d" * depth + r"\.venv\Lib\site-packages"
    monkeypatch.setattr(install.sysconfig, "get_path", lambda _: site)
    assert install.main([]) == status == ("too long for Windows" in capsys.readouterr().err)


def test_every_dependency_of_the_package_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = sum(project["optional-dependencies"].values(), project["dependencies"])
    assert [line for line in wanted if "<" not in line] == []


def test_a_homework_folder_asks_only_for_what_its_phase_uses():
    def asked(number):
        files = starter(all_units()[number])
        assert "scripts/install.py" in files
        return set(map(name_of, files["requirements.txt"].decode().splitlines()))

    early = {"torch", "numpy", "safetensors", "tqdm", "pytest", "hypothesis"}
    assert asked(4) == early | {"transformers", "tokenizers"}  # which the tests compare with
    assert asked(7) - asked(6) == {"triton", "psutil"}
    full = {"numba", "llguidance", "prometheus_client", "filelock"}
    assert {"fastapi", "uvicorn", "openai"} <= asked(8) - asked(7)
    assert full <= asked(-1) - asked(8)  # a track


@pytest.mark.parametrize("words", [["course", "diff", "0"], ["phase1_naive", "熊猫 🐼"]])
def test_output_can_be_piped_under_a_windows_code_page(words):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output([sys.executable, "-m", *words], cwd=ROOT, env=env)
    assert not printed.decode("utf-8").isascii()


def first_cell(phase):
    cells = json.loads(phase.lesson.read_bytes())["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.parametrize("track", [u for u in all_units() if u.track], ids=lambda u: u.track)
def test_a_tracks_first_cell_goes_to_the_engine_and_may_run_twice(track, monkeypatch):
    monkeypatch.chdir(track.lesson.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for _ in range(2):
        exec(first_cell(track), {})
        assert track.path.samefile(os.getcwd())


@each_phase
def test_every_lesson_has_the_same_first_cell_which_does_nothing_here(phase, tmp_path, monkeypatch):
    assert first_cell(phase).replace(phase.name, "phase0_basics") == first_cell(find_phase(0))
    monkeypatch.chdir(tmp_path)
    exec(first_cell(phase), {})
    assert tmp_path.samefile(os.getcwd()) and not os.listdir()


def test_colab_keeps_the_packages_that_it_has_loaded():
    packages = colab.packages(find_phase("electives"))
    assert {"numpy", "matplotlib", "torch>=2.11", "triton"} <= set(packages)
    assert {"numba", "fastapi", "openai"} <= set(map(name_of, packages))


@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_in_colab_the_first_cell_fetches_the_phase_and_may_run_twice(tmp_path):
    phase, origin, content = find_phase(1), tmp_path / "origin", tmp_path / "content"
    for name in "course", phase.name:
        shutil.copytree(ROOT / name, origin / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "requirements.txt", origin)
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    env |= {"PIP_DRY_RUN": "1", "PIP_NO_INDEX": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in ["init"], ["add", "."], ["commit", "-m", "Everything"]:
        subprocess.run(git + words, cwd=origin, env=env, check=True, capture_output=True)
    content.mkdir()
    cell = first_cell(phase)
    script = [
        "import sys; sys.modules['google.colab'] = sys",
        cell,
        cell,
        "import figures, stepllm",
    ]
    printed = subprocess.check_output(
        [sys.executable, "-c", "\n".join([*script, "print(stepllm.__file__)"])],
        cwd=content,
        env=env,
        input=origin.as_uri(),
        text=True,
    )
    assert os.path.join("content", "stepllm-course", phase.name, "stepllm") in printed
