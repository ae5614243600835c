"""What only a real process shows."""

import json
import os
import subprocess
import sys

import pytest
from cli_support import run, write_voc

import anchorkit as ak

ANCHORKIT = [sys.executable, "-m", "anchorkit"]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *ANCHORKIT[1:], *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.split("|")[-1].strip() for line in lines}


def test_a_command_imports_only_what_it_needs(tmp_path):
    assert "numpy" not in imported_by("--help")
    fit = imported_by("fit", write_voc(tmp_path / "voc", [(9, 9)]), "-k1")
    assert "numpy" in fit
    assert not fit & {"torch", "matplotlib", "jinja2", "onnx"}


def test_a_closed_pipe_is_quiet_and_is_no_verdict(tmp_path):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    command = [*ANCHORKIT, "fit", write_voc(tmp_path / "voc", [(9, 9)]), "-k1"]
    result = subprocess.run(command, stdout=writing_end, stderr=subprocess.PIPE)
    os.close(writing_end)
    assert (result.returncode, result.stderr) == (141, b"")


def test_names_survive_an_output_that_cannot_spell_them(tmp_path):
    command = [*ANCHORKIT, "inspect", write_voc(tmp_path / "voc", [(9, 9)], "猫")]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"\u732b" in subprocess.run(command, capture_output=True, env=environment).stdout


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (ZeroDivisionError, 70)])
def test_neither_ctrl_c_nor_a_bug_looks_like_a_verdict(monkeypatch, error, status):
    def fail(*_arguments, **_options):
        raise error

    monkeypatch.setattr("anchorkit.trial.inputs.read_boxes", fail)
    assert run("fit", "anything").exit_code == status


def test_every_public_name_resolves():
    assert {"plan", "Head"} < {*ak.__all__} <= {*dir(ak)}
    assert all(getattr(ak, name).__name__ == name for name in ak.__all__)


def test_json_may_come_before_the_command(tmp_path):
    labels = write_voc(tmp_path / "voc", [(9, 9)])
    assert json.loads(run("--json", "inspect", labels).stdout)["boxes"] == 1
    assert "error" in json.loads(run("--json", "plan").stdout)
