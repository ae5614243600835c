"""Inputs of kinds that people publish, through the command. expected.json has the answer."""

import json
from pathlib import Path

import pytest
from cli_support import run

CASES = sorted(path.parent for path in Path(__file__).parent.glob("*/wild/*/expected.json"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_wild(case, monkeypatch):
    expected = json.loads((case / "expected.json").read_text(encoding="utf-8"))
    monkeypatch.chdir(case)
    is_text = "--as" in expected["args"]
    result = run(*expected["args"], *["--json"] * (not is_text))
    assert result.exit_code in expected["exit"], result.stderr
    if "stderr_has" in expected:
        assert all(word in result.stderr for word in expected["stderr_has"]), result.stderr
        return
    if is_text:
        assert result.stdout
        return
    found = json.loads(result.stdout)
    assert {key: found[key] for key in expected.get("json", ())} == expected.get("json", {})
    for key, name in ("strides", "stride"), ("anchors", "anchors"):
        if key in expected:
            assert [level[name] for level in found["levels"]] == expected[key]
    codes = {problem["code"] for problem in found["problems"]}
    assert codes >= {*expected.get("problem_codes", ())}
    if expected["args"][0] == "inspect" or expected.get("no_problems"):
        assert codes == {*expected.get("problem_codes", ())}
