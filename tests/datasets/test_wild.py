"""Datasets of kinds that people publish, through the command. expected.json has the answer."""

import json
from pathlib import Path

import pytest
from cli_support import run

CASES = sorted(path.parent for path in (Path(__file__).parent / "wild").glob("*/expected.json"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_wild(case, monkeypatch):
    expected = json.loads((case / "expected.json").read_text(encoding="utf-8"))
    monkeypatch.chdir(case)
    result = run(*expected["args"], "--json")
    assert result.exit_code in expected["exit"], result.stderr
    if "stderr_has" in expected:
        assert all(word in result.stderr for word in expected["stderr_has"]), result.stderr
        return
    found = json.loads(result.stdout)
    assert {key: found[key] for key in expected.get("json", ())} == expected.get("json", {})
    assert {problem["code"] for problem in found["problems"]} == {
        *expected.get("problem_codes", ())
    }
