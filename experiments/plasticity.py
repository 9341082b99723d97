"""Runs plasticity.toml and prints, as Markdown, how well each method learns early and late in the stream."""

from pathlib import Path

from scipy import stats

import jaxcl

SHOWN_POINTS = (1, 9, 19)


def main() -> None:
    results = jaxcl.run(Path(__file__).with_suffix(".toml"))
    tasks = results.contexts["context"].nunique()
    curves = results.curves.join(results.runs["method"], on="run")
    # The curve holds means since the start, so a stretch's own mean comes from differences of sums.
    sums = curves.assign(hits=curves["online_accuracy"] * curves["online_examples"]).groupby("run")
    curves["accuracy"] = 100 * sums["hits"].diff() / sums["online_examples"].diff()
    curves["dead_units"] *= 100
    curves["point"] = sums.cumcount()
    stretch = tasks // curves["point"].nunique()
    print("| Method | Tasks | Online accuracy % | Dead units % | Weight norm | Feature rank |")
    print("|---|---|--:|--:|--:|--:|")
    for method, own in curves.groupby("method", sort=False):
        for point in SHOWN_POINTS:
            rows = own[own["point"] == point]
            half_width = stats.sem(rows["accuracy"]) * stats.t.ppf(0.975, len(rows) - 1)
            means = " | ".join(
                f"{rows[name].mean():.1f}" for name in ("dead_units", "weight_norm", "feature_rank")
            )
            span = f"{point * stretch + 1}–{(point + 1) * stretch}"
            print(f"| {method} | {span} | {rows['accuracy'].mean():.1f} ± {half_width:.1f} | {means} |")


if __name__ == "__main__":
    main()
