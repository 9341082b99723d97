"""A scenario's card as `jaxcl describe` prints it."""

from typing import Any

from jaxcl.cli.terminal import console, printable, table
from jaxcl.errors import listed

MOST_ROWS = 12
TYPES = {
    "incremental": "incremental learning (section 6.1 of the paper)",
    "lifelong": "lifelong learning (section 6.2 of the paper)",
    "real_concept": "learning under real concept drift (section 6.3 of the paper)",
    "hybrid": "a hybrid (section 6.4 of the paper)",
    "stationary": "stationary",
    "unknown": "recorded, so only drifts in the labels' frequencies and those added on purpose are known",
}
ANNOTATIONS = {
    "train_and_test": "task labels in training and at test",
    "train": "task labels in training only",
    "boundaries": "boundary signals only",
    "none": "none",
}


def print_card(card: dict[str, Any]) -> None:
    out = console()
    title = " ".join([card["scenario"], *(f"{name}={value}" for name, value in card["swept"].items())])
    out.print(f"{printable(title)}: {TYPES[card['type']]}", style="bold")
    out.print(f"Kinds of drift: {', '.join(card['kinds']) or 'none'}; {card['intensity']}")
    out.print(f"Annotation: {ANNOTATIONS[card['annotation']]}")
    print_assumptions(card["assumptions"])
    out.print(
        f"Seed {card['seed']}: {card['visits']:,} visits in {card['steps']:,} steps; "
        f"a step stays in its context with frequency α = {card['stay_probability']:.4g}"
    )

    contexts = table("context", "classes", "train", "test", "")
    for number, context in enumerate(card["contexts"][:MOST_ROWS]):
        pairs = zip(context["classes"], context["labels"], strict=True)
        classes = listed((f"{name}" if name == label else f"{name}→{label}" for name, label in pairs), 10)
        settings = ", ".join(f"{name} {value:.3g}" for name, value in context["settings"].items())
        contexts.add_row(
            str(number),
            printable(classes),
            f"{context['train_examples']:,}",
            f"{context['test_examples']:,}",
            settings,
        )
    drifts = table("drift", "first at step", "times", "kind and size")
    for drift in card["drifts"][:MOST_ROWS]:
        effects = "\n".join(
            f"{each['kind']}: {each['size']:.3g} {each['measure']}" for each in drift["effects"]
        )
        drifts.add_row(
            f"{drift['from']} → {drift['to']}",
            f"{drift['first_step']:,}",
            str(drift["times"]),
            effects or "none known",
        )
    for grid, total in ((contexts, card["context_count"]), (drifts, card["drift_count"])):
        if total > MOST_ROWS:
            grid.add_row(f"{total - MOST_ROWS:,} more")
        if total:
            out.print(grid)


def print_assumptions(assumptions: dict[str, bool | None]) -> None:
    for heading, verdict in (("Holds", True), ("Does not hold", False), ("Not known", None)):
        if names := [name.replace("_", " ") for name, holds in assumptions.items() if holds is verdict]:
            console().print(f"{heading}: {', '.join(names)}")
