"""The code and configs in the README and the docs run."""

import re
import tomllib

import pytest
from support import ROOT

from jaxcl.build import build_experiment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = {
        page.name: re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
        for page in PAGES
    }
    return {name: code for name, code in found.items() if code and name != "data.md"}


@pytest.mark.parametrize("page", blocks("python"))
def test_python_examples_give_results(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec("\n".join(blocks("python")[page]), names)
    assert set(names["results"].runs["status"]) == {"ok"}
    for suite in (each() for name, each in names.items() if name.startswith("Test")):
        for check in (name for name in dir(suite) if name.startswith("test_")):
            getattr(suite, check)()


@pytest.mark.parametrize(
    "text", [text for texts in blocks("toml").values() for text in texts], ids=lambda text: text[:24]
)
def test_toml_examples_are_valid(text):
    defaults = {
        "scenarios": {"s": {"kind": "permuted", "annotation": "train_and_test"}},
        "methods": {"m": {"kind": "finetune"}},
    }
    assert build_experiment(defaults | tomllib.loads(text) | {"data": "digits", "seeds": 1}).cells
