import sys

from anchorkit.cli import shared
from anchorkit.errors import Problem
from anchorkit.report.blocks import Code, Points, Table, Text, percent, problem_blocks
from anchorkit.report.terminal import show


def test_users_text_neither_steers_the_terminal_nor_is_markup(capsys):
    text = "[red]a[/b] :smile: \x1b[2J\x9b\u202e\udcff"
    show([Text(text), Table("", ["name"], [[text]]), Code("", text), Points("", [text])])
    assert capsys.readouterr().out.count(r"[red]a[/b] :smile: \x1b[2J\x9b\u202e\udcff") == 4


def test_a_narrow_terminal_wraps_prose_but_no_number_and_no_line_to_paste(capsys, monkeypatch):
    for variable, value in {
        "COLUMNS": "30",
        "TTY_COMPATIBLE": "1",
        "FORCE_COLOR": "1",
        "TERM": "xterm",
    }.items():
        monkeypatch.setenv(variable, value)
    words = "10,13,  " * 9 + "1"
    show([Text(words), Code("", words), Table("", ["n"] * 5, [["123,456"] * 5], names=0)])
    lines = capsys.readouterr().out.splitlines()
    assert "".join(lines).count("123,456") == 5
    assert len(lines[0]) <= 30
    assert lines.count(words) == 1


def test_a_rare_trouble_is_not_rounded_away():
    assert [percent(share) for share in (0, 1e-5, 0.1234)] == ["0.0%", "<0.1%", "12.3%"]


def test_problems_are_counted_by_kind_with_the_first_few():
    problems = [Problem("rare", "b"), *(Problem("usual", "a", "f.txt", i) for i in range(1, 8))]
    (table,) = problem_blocks(problems, each=2)
    assert table.rows == [["usual (7)", "f.txt:1: a"], ["", "f.txt:2: a"], ["rare (1)", "b"]]
    assert "5 more" in table.note


def test_progress_shows_on_a_terminal_only(capsys, monkeypatch):
    with shared.progress("Reading") as update:
        assert update is None
    monkeypatch.setattr(shared, "_AFTER_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with shared.progress("Reading") as update:
        update(1, 2)
    assert "50%" in capsys.readouterr().err
