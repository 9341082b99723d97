"""The command line. Each command imports what it needs, so that --help answers at once."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxcl.errors import InputError

if TYPE_CHECKING:
    from jaxcl.experiment import Experiment

app = typer.Typer(
    help="A fast continual-learning engine on JAX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file, or a preset such as demo.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting, such as train.epochs=3."),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The results' folder; by default results/NAME.")
]
Debug = Annotated[
    bool, typer.Option("--debug", help="Compile nothing, so that print and breakpoint work in hooks.")
]


@app.command()
def run(config: Config, out: Out = None, overrides: Overrides = None, debug: Debug = False) -> None:
    """Run an experiment, store its results and print their summary."""
    from jaxcl.cli.summary import print_summary
    from jaxcl.conduct import conduct

    folder = out or Path("results") / Path(config).stem
    results, stored = conduct(
        _experiment(config, overrides), folder.expanduser(), progress=True, or_next=out is None, debug=debug
    )
    print_summary(results)
    typer.echo(f"Results are in {stored}")


@app.command()
def describe(config: Config, overrides: Overrides = None) -> None:
    """Show the drifts, annotation and assumptions of each scenario."""
    from jaxcl.cli.cards import print_card
    from jaxcl.conduct import cards

    for card in cards(_experiment(config, overrides)):
        print_card(card)


@app.command("list")
def list_() -> None:
    """Show the datasets, scenarios, methods, models and presets, with their options."""
    from jaxcl.cli.listing import print_listing

    print_listing()


def _experiment(config: str, overrides: list[str] | None) -> "Experiment":
    from jaxcl.build import build_experiment
    from jaxcl.config import read_config

    return build_experiment(read_config(config, overrides or ()))


def main() -> None:
    # Output in a narrow encoding must not fail on ± or α.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="jaxcl")
    except InputError as error:
        from jaxcl.cli.terminal import printable

        typer.echo(f"Error: {printable(error)}", err=True)
        sys.exit(2)
