"""Protobuf's text format: what is read, and what an edit leaves alone."""

import random
from pathlib import Path

import pytest

from anchorkit.configs.syntax.proto import Message
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.errors import ConfigError


def parsed(text):
    return Message.parse(ConfigText(Path("a.config"), text))


def updated(text, **values):
    root = parsed(text)
    return root.node.source.spliced(root.message("m").update(values)).text


@pytest.mark.parametrize(
    "text",
    [
        "m { r: 0.5 r: 2 r: 0.3333 }",
        "m: { r: [.5, 2., 3333e-4] };",
        "m<r:0.5f,r:[2];r:[] r : 0.3333F>",
        "m { r: 5E-1 } other { r: 7 } m: [{ r: 0x2 }, < r: 0.333299994469 >]",
        '# m {\r\nm # {\r\n{ s: \'}#"\' "\\"\'" r # 1\r\n: [0.5, # 3,\r\n 02, '
        "0.33329999446868896] }",
        "[an.extension] { e: ENUM n: -inf } m { r: [0.5, 2.0, 0.333299994] }",
    ],
)
def test_spellings(text):
    assert [item.value for item in parsed(text).message("m").repeated("r")] == [0.5, 2, 0.3333]


def test_the_last_value_counts():
    message = parsed("m { a: 1 b: t one {} } m { a: 010 c: False d: 1.00390625 two {} }").message(
        "m"
    )
    assert [message.get(name, 5).value for name in "adz"] == [8, 1.00390625, 5]
    assert [message.flag(name, name == "c") for name in "bcz"] == [True, False, False]
    assert message.choice().name == "two"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("\nm {\n a: 1\n", 2, "never closed"),
        ("m {\n a: 1 }\n}", 3, "found '}'"),
        ("m <\n a: 1 }", 2, "found '}'"),
        ("m {\n a = 1 }", 2, "a colon or a brace after a"),
        ("m {\n a: [1 2] }", 2, "a comma or ]"),
        ("m {\n a: 'open\n' }", 2, "closing quote"),
        ("m {\n a: \u201cpath\u201d }", 2, "expected a value"),
        ("m {\n a: 1/3 }", 2, "found '/3"),
        ("m { a:", 1, "the end of the file"),
        pytest.param("m {" * 100_000, 1, "64 levels deep", id="deep"),
        pytest.param("m: [{" * 100_000, 1, "64 levels deep", id="deep lists"),
        pytest.param("a:1 " * 250_000, 1, "200,000 tokens", id="long", marks=pytest.mark.slow),
    ],
)
def test_faults_name_their_line(text, line, cause):
    with pytest.raises(ConfigError, match=f"a.config:{line}: .*{cause}"):
        parsed(text)


LINES = "m {\r\n\tr: 1.0f\r\n\tr: 2 # wide\r\n\tr: .5,\r\n}"


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        (LINES, {"r": (1, 3, 0.5)}, LINES.replace("2", "3")),
        (LINES, {"r": (1,)}, "m {\r\n\tr: 1.0f\r\n\t# wide\r\n}"),
        (LINES, {"r": (1, 2, 0.5, 4)}, LINES.replace(",", ",\r\n\tr: 4")),
        (LINES, {"s": (1, 2), "z": ()}, LINES.replace(",", ",\r\n\ts: [1, 2]")),
        ("m { r: [1.0, 2] }", {"r": (1, 2, 3)}, "m { r: [1.0, 2, 3] }"),
        ("m { r: 1; }", {"r": (1, 2)}, "m { r: 1; r: 2 }"),
        ("m <a: 1 a: 2>", {"a": 3, "b": True}, "m <a: 1 a: 3 b: true >"),
        (" m {\n }", {"t": "x"}, ' m {\n   t: "x"\n }'),
    ],
)
def test_edits_keep_the_style(text, values, expected):
    assert updated(text, **values) == expected


def test_any_list_can_become_any_other():
    rng = random.Random(0)
    places, gaps = ["r: 1", "r: [2, 3]", "r: []", "r:4;", "x: 9"], [" ", "\n", "  # c\n", "\r\n  "]
    for _ in range(300):
        body = "".join(rng.choice(places) + rng.choice(gaps) for _ in range(rng.randrange(5)))
        values = tuple(rng.choices(range(1, 5), k=rng.randrange(6)))
        text = updated(f"m {{{rng.choice(gaps)}{body}}}", r=values)
        assert tuple(item.value for item in parsed(text).message("m").repeated("r")) == values
        assert text.count("x: 9") == body.count("x: 9") and text.count("# c") >= body.count("# c")
        assert updated(text, r=values) == text
