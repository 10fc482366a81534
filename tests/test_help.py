"""The docstrings of the public names are complete and true, and their examples run."""

import dataclasses
import doctest
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

import gpu_krls
from gpu_krls import KRLS, AutoForecaster, Forecaster, SweepCV, datasets, fixed_point, report
from gpu_krls.datasets import samples
from gpu_krls.diagnostics import Diagnostics
from gpu_krls.models.auto_forecaster import Check
from gpu_krls.models.docstrings import TEXTS, documented
from gpu_krls.selection.verification import Verification
from tests.support import ROOT

PUBLIC = {
    name: getattr(module, name)
    for module in (gpu_krls, datasets, fixed_point, report)
    for name in module.__all__
} | {result.__name__: result for result in (Check, Diagnostics, Verification)}
MEMBERS = {
    f"{owner}.{name}": member
    for owner, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name, member in inspect.getmembers(kind)
    if not name.startswith("_")
    and (inspect.isroutine(member) or isinstance(member, property))
    and (getattr(getattr(member, "fget", member), "__module__", "") or "").startswith("gpu_krls.")
}
CALLABLES = {
    name: member
    for name, member in (PUBLIC | MEMBERS).items()
    if callable(member) and not (inspect.isclass(member) and issubclass(member, Exception))
}
SAMPLES = {name: getattr(samples, name) for name in ("sales", "stores", "houses", "write_samples")}


def entries(member, *titles):
    """The type of each name in these sections of its docstring. An entry must have a text."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(member), flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    text = "\n".join(sections.get(title, "") for title in titles)
    return {
        name.lstrip("*"): kind
        for names, kind in re.findall(r"^(\S.*?)(?: : (.*))?\n {4}\S", text, re.MULTILINE)
        for name in names.split(", ")
    }


def parameters(member):
    return {n: p for n, p in inspect.signature(member).parameters.items() if n != "self"}


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout


@pytest.mark.parametrize("name", CALLABLES | SAMPLES)
def test_the_parameters_and_the_result_are_documented(name):
    member = (CALLABLES | SAMPLES)[name]
    if inspect.isclass(member) and hasattr(member, "get_params"):
        # A dataclass lists its base's fields first.
        assert sorted(entries(member, "Parameters")) == sorted(parameters(member))
        return
    if inspect.isclass(member) and (dataclasses.is_dataclass(member) or issubclass(member, tuple)):
        assert parameters(member).keys() <= entries(member, "Parameters", "Attributes").keys()
        return
    assert list(entries(member, "Parameters")) == list(parameters(member))
    if not inspect.isclass(member) and inspect.signature(member).return_annotation is not None:
        assert entries(member, "Returns", "Yields")


def test_the_documented_defaults_are_the_real_ones():
    stated, real = {}, {}
    for name, member in CALLABLES.items():
        for parameter, kind in entries(member, "Parameters").items():
            if (default := parameters(member)[parameter].default) not in (None, inspect._empty):
                real[name, parameter] = default
            if "default=" in kind:
                stated[name, parameter] = eval(kind.partition("default=")[2], {"np": np})
    assert stated == real


@pytest.mark.parametrize("name", [name for name, m in MEMBERS.items() if isinstance(m, property)])
def test_a_property_is_among_its_classs_attributes(name):
    owner, attribute = name.split(".")
    assert entries(PUBLIC[owner], "Attributes").get(attribute)


@pytest.mark.parametrize(
    "model",
    [
        KRLS(),
        Forecaster(),
        AutoForecaster(),
        SweepCV(Forecaster(), {"width": [2, 4]}, per_series=True),
        fixed_point.SVMSGD(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_what_a_fit_adds_is_documented(model):
    X, y = datasets.nonlinear_regression(100)
    model.fit(*((X, y > 0) if isinstance(model, KRLS | fixed_point.SVMSGD) else (y,)))
    added = {name for name in vars(model) if name.endswith("_") and not name.startswith("_")}
    assert added
    assert added <= entries(type(model), "Attributes").keys()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0)
    assert test.examples
    told = []
    assert not doctest.DocTestRunner(verbose=False).run(test, out=told.append).failed, "".join(told)


def test_every_shared_text_is_used_and_every_place_is_filled():
    everything = "\n".join(map(inspect.getdoc, (PUBLIC | MEMBERS).values()))
    assert re.findall(r"^ *\{\w+\}$", everything, re.MULTILINE) == []
    words = " ".join(everything.split())
    assert [name for name, text in TEXTS.items() if " ".join(text.split()) not in words] == []


def test_a_place_with_no_text_is_an_error():
    def function():
        """Parameters
        {no_such_text}
        """

    with pytest.raises(KeyError, match="no_such_text"):
        documented(function)


def test_it_imports_with_no_docstrings():
    # Only the decorator is compiled under -OO: to compile the dependencies again would be slow.
    program = (
        "import runpy; documented = runpy.run_path('gpu_krls/models/docstrings.py')['documented']\n"
        "@documented\n"
        "class Model:\n"
        "    '{width}'\n"
        "print(Model.__doc__)"
    )
    assert python("-OO", "-c", program) == "None\n"


def test_the_subpackages_are_imported_on_first_use():
    program = (
        "import sys, gpu_krls\n"
        "print('numpy' in sys.modules, {'datasets', 'fixed_point', 'report'} <= {*dir(gpu_krls)})\n"
        "print(len(gpu_krls.datasets.lorenz(5)), 'gpu_krls.report' in sys.modules)\n"
        "print(gpu_krls.report.__name__, gpu_krls.fixed_point.__name__)"
    )
    assert python("-c", program) == "False True\n5 False\ngpu_krls.report gpu_krls.fixed_point\n"


def test_the_reference_has_every_public_name():
    pages = "\n".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.rst"))
    shown = set(re.findall(r"^\.\. auto\w+:: (?:\S+\.)?(\w+)$", pages, re.MULTILINE))
    assert {*gpu_krls.__all__, "datasets", "fixed_point", "report"} <= shown
