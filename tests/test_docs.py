"""Runs the `python` and `sh` blocks of each page in order, and follows its links.

A `text` block straight after an example is its output. A line of only "…" there stands for any
lines that were left out.
"""

import argparse
import contextlib
import io
import re
import shlex

import pytest

from gpu_krls.cli.main import main
from gpu_krls.cli.parser import build_parser
from gpu_krls.datasets.samples import write_samples
from tests.emulator import emulated_gpu
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

BLOCK = r"((?:(?!```).*\n)*)```\n"
EXAMPLE = re.compile(rf"^```(python|sh)\n{BLOCK}(?:\n```text\n{BLOCK})?", re.MULTILINE)
NUMBER = r"-?\d+(?:,\d{3}(?![\d.]))*(?:\.(\d*))?(?:e([-+]?\d+))?"
TOKEN = re.compile(rf"\d{{4}}-\d\d-\d\d|{NUMBER}|\w+|─+|\S")
# These depend on the machine: how long the work takes, and its rounding errors.
PROGRESS = re.compile(r"^(note: Compiling .*|(Sweeping .*|Searching): \d+%)\n", re.MULTILINE)
DIGITS = re.compile(r"[\d.]+(?= digits| in the worst prediction)")


def examples(page):
    return EXAMPLE.findall(page.read_text("utf-8"))


def tokens(text):
    """By line. Spacing, and so the length of a table's rule, follows the numbers' widths."""
    lines = DIGITS.sub("some", PROGRESS.sub("", re.sub("─+", "─", text))).splitlines()
    return [[token[0] for token in TOKEN.finditer(line)] for line in lines if line.strip()]


def is_alike(shown, real):
    """Words and dates exactly. Numbers within 3%, or by one in the last decimal shown."""
    number = re.fullmatch(NUMBER, shown)
    if not (number and re.fullmatch(NUMBER, real)):
        return shown == real
    last_place = 10.0 ** (int(number[2] or 0) - len(number[1])) if number[1] else 0
    shown, real = (float(text.replace(",", "")) for text in (shown, real))
    return abs(shown - real) <= max(0.03 * abs(shown), 1.01 * last_place)


def lines_match(shown, real):
    if shown[:1] == [["…"]]:
        return any(lines_match(shown[1:], real[start:]) for start in range(len(real) + 1))
    if not (shown and real):
        return shown == real
    is_same = len(shown[0]) == len(real[0]) and all(map(is_alike, shown[0], real[0]))
    return is_same and lines_match(shown[1:], real[1:])


def shows(shown, real):
    return lines_match(tokens(shown), tokens(real))


def output_of(language, code, names):
    """Both streams, as a terminal would mix them."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        if language == "python":
            with emulated_gpu() if "import cupy" in code else contextlib.nullcontext():
                exec(code, names)
        else:
            for line in code.splitlines():
                command, *arguments = shlex.split(line, comments=True)
                assert (command, main(arguments)) == ("gpu-krls", 0), out.getvalue()
    return out.getvalue()


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_give_the_output_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpu_krls.engines.choice.gpu_is_present", lambda: False)
    if page.name != "README.md":  # It starts from nothing, as its reader does.
        write_samples()
    names = {}
    for language, code, shown in examples(page):
        real = output_of(language, code, names)
        if "gpu-krls doctor" not in code:  # That describes the machine.
            assert shows(shown, real), f"{code}\nprints\n\n{real}"


@pytest.mark.parametrize(
    ("shown", "is_right"),
    [
        ("2024-07-01 RMSE 1,010 of 0.02\nlags 4\nagrees to 7.1 digits", True),
        ("2024-07-01  RMSE  1000 of 0.03\n…", True),
        ("…\nagrees to 5.9 digits", True),
        ("2024-07-02 RMSE 1,010 of 0.02\n…", False),
        ("2024-07-01 MASE 1,010 of 0.02\n…", False),
        ("2024-07-01 RMSE 1,100 of 0.02\n…", False),
        ("2024-07-01 RMSE 1,010 of 0.04\n…", False),
        ("…\nlags 5\n…", False),
        ("…\nlags\n…", False),
        ("…\nlags 4", False),
        ("", False),
    ],
)
def test_only_rounding_and_marked_cuts_are_forgiven(shown, is_right):
    real = "Searching: 0%\n2024-07-01 RMSE 1,010 of 0.02\nlags 4\nagrees to 7.1 digits\n"
    assert shows(shown, real) == is_right


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_option_of_the_command_has_help():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        assert [action.dest for action in parser._actions if not action.help] == [], name
    assert "as CSV." in commands.choices["forecast"].format_help()
