"""Tables, intervals and paired comparisons, against SciPy and by hand."""

import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

import jaxcl
from jaxcl.results.statistics import holm

ODD = "=_a_ *b* $x^2$ & <i>#1</i> | 5% ~ {c} \\end{table} [0] -- λ"


def results_of(scores, metric="final_accuracy", scenarios=("s",)):
    """From each method's score by seed. NaN is a diverged run."""
    runs = pd.DataFrame(
        {
            "scenario": name,
            "method": method,
            "seed": seed,
            "status": "diverged" if np.isnan(value) else "ok",
            metric: value,
        }
        for name in scenarios
        for method, values in scores.items()
        for seed, value in enumerate(values)
    )
    info = {"swept": [], "cards": [{"scenario": name, "swept": {}} for name in scenarios]}
    return jaxcl.Results(runs, *[pd.DataFrame()] * 4, info, None)


@pytest.mark.parametrize(
    ("error", "words"), [("ci95", "95% interval"), ("sem", "standard error"), ("sd", "deviation")]
)
def test_a_table_has_the_error_bar_that_its_caption_states(error, words):
    values = np.random.default_rng(0).random(7)
    table = results_of({"a": values, "b": [*values[:6], np.nan], "c": [np.nan] * 7}).table(error=error)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    expected = {"ci95": (high - low) / 2, "sem": stats.sem(values), "sd": values.std(ddof=1)}[error]
    assert table.rows[0] == ["a", f"{100 * values.mean():.1f} ± {100 * expected:.1f}"]
    assert table.rows[1][1].endswith("(6 of 7 seeds)") and table.rows[2] == ["c", "diverged"]
    assert "7 seeds" in table.caption and words in table.caption
    saved = pd.read_csv(io.StringIO(table.csv()))
    assert saved[error][0] == pytest.approx(expected) and saved["seeds"].tolist() == [7, 6, 0]


def test_one_metric_gets_a_column_for_each_scenario():
    results = results_of({"z": [0.1, 0.1], "a": [0.5, 0.5]}, scenarios=("t", "s"))
    results.runs.loc[results.runs["scenario"] == "s", "final_accuracy"] += 0.2
    table = results.table("final_accuracy")
    assert [table.header, *table.rows] == [
        ["method", "t", "s"],
        ["z", "10.0 ± 0.0", "30.0 ± 0.0"],
        ["a", "50.0 ± 0.0", "70.0 ± 0.0"],
    ]


@pytest.mark.parametrize(("metric", "sign"), [("final_accuracy", 1), ("cumulative_loss", -1)])
def test_differences_are_paired_over_the_seeds_that_both_finished(metric, sign):
    rng = np.random.default_rng(1)
    base = 10 * rng.random(9)
    scores = {
        "a": base,
        "b": base + 0.1 + 0.1 * rng.standard_normal(9),
        "c": base + 0.1 * rng.standard_normal(9),
    }
    scores["b"][4] = np.nan
    frame = results_of(scores, metric).compare(metric).frame
    assert frame[["method", "baseline"]].to_numpy().tolist() == [["b", "a"], ["c", "a"], ["c", "b"]]
    for row in frame.itertuples():
        gaps = scores[row.method] - scores[row.baseline]
        test = stats.ttest_rel(scores[row.method], scores[row.baseline], nan_policy="omit")
        assert (row.p, row.difference + row.ci95) == pytest.approx(
            (test.pvalue, test.confidence_interval().high)
        )
        assert row.difference + row.ci95_family == pytest.approx(test.confidence_interval(1 - 0.05 / 3).high)
        assert (row.worst_seed, row.wins) == (np.nanargmin(sign * gaps), (sign * gaps > 0).sum())
        assert (row.worst_difference, row.left_out) == (gaps[row.worst_seed], np.isnan(gaps).sum())
    assert frame["p_holm"].min() == pytest.approx(3 * frame["p"].min())
    assert results_of(scores, metric).compare(metric, "b").frame["method"].tolist() == ["a", "c"]


def test_equal_methods_single_seeds_and_diverged_ones_claim_nothing():
    scores = {"a": [0.1, 0.2], "same": [0.1, 0.2], "half": [0.9, np.nan], "none": [np.nan] * 2}
    table = results_of(scores).compare(baseline="a")
    np.testing.assert_equal(table.frame["p_holm"].tolist(), [1, np.nan, np.nan])
    assert table.rows[2] == ["none", "a", "", "", "0 of 0 (2 left out)", ""]


def test_a_list_of_methods_sets_the_order_and_none_selects_what_is_blank():
    results = results_of({"a": [0.1], "b": [np.nan], "c": [0.3]})
    assert [row[0] for row in results.table(["final_accuracy"], method=["c", "a"]).rows] == ["c", "a"]
    assert results.select(final_accuracy=None)["method"].tolist() == ["b"]


def test_holm_by_hand():
    np.testing.assert_allclose(
        holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6])), [0.09, np.nan, 0.04, 0.09, 0.6]
    )


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holm_lies_between_no_correction_and_bonferroni_and_keeps_the_order(p):
    p = np.array(p)
    assert (
        (p <= holm(p)).all()
        and (holm(p) <= len(p) * p).all()
        and (np.diff(holm(p)[np.argsort(p)]) >= 0).all()
    )


def test_names_stay_text_in_markdown_html_csv_and_the_terminal():
    results = results_of({ODD: [0.1, 0.2], "\x1b[2J\nb": [0.3, 0.5]})
    table = results.table()
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table.markdown())
    inline = [each.children for each in tokens if each.children]
    assert {part.type for parts in inline for part in parts} == {"text"}
    assert ODD in ["".join(part.content for part in parts) for parts in inline]
    assert "<i>" not in results._repr_html_() and "&lt;i&gt;" in results._repr_html_()
    assert pd.read_csv(io.StringIO(table.csv()))["method"][0] == f"'{ODD}"
    assert "\x1b" not in str(table) and len(str(table).splitlines()) == 4


def test_latex_has_booktabs_rules_and_escaped_names():
    latex = results_of({ODD: [0.2, 0.1], "b": [0.3, 0.4]}).compare(baseline="b").latex()
    assert all(latex.count(each) == 1 for each in (r"\toprule", r"\midrule", r"\bottomrule", r"\end{table}"))
    assert r"\$x\textasciicircum{}2\$ \& \textless{}i" in latex and r"& $-$20.0 $\pm$ 127.1 &" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    results = results_of({ODD: [0.2, 0.1], "[b": [0.3, 0.4], "*c": [0.1, 0.1]}, scenarios=(ODD,))
    results.table().titled(ODD, "tab:a_b").save(tmp_path / "means.tex")
    results.compare().save(tmp_path / "pairs.TEX")
    page = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    page += r"\begin{document}\input{means}\input{pairs.TEX}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda results: results.table("final_acuracy"), "Did you mean 'final_accuracy'"),
        (lambda results: results.table(error="ci"), "Did you mean 'ci95'"),
        (lambda results: results.table().save("table.xlsx"), "one of .csv, .md, .tex"),
        (lambda results: results.table(method=["a", "bb"]), "Unknown method 'bb'"),
        (lambda results: results.compare(baseline="x"), "Choose from: a, b"),
        (lambda results: results.compare(method="a"), "nothing to compare"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jaxcl.InputError, match=message):
        call(results_of({"a": [0.1, 0.2], "b": [0.3, 0.5]}))
