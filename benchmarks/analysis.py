"""Times `jaxcl analyze` on the Elec2 table, and with each row ten times, which keeps its drifts."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd
from servers import command_seconds

MOST_SECONDS, MOST_GROWTH = 30, 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    streams = Path(os.environ.get("JAXCL_DATA_DIR", "."), "streams")
    parser.add_argument("table", nargs="?", default=streams / "electricity.csv")
    table, seconds = pd.read_csv(parser.parse_args().table), []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            table.loc[table.index.repeat(copies)].to_csv(file := Path(folder, "rows.csv"), index=False)
            arguments = ("analyze", file, "--label", "class", "--out", folder)
            seconds.append(command_seconds(*arguments, XDG_CACHE_HOME=folder))
            drifts = len(json.loads(Path(folder, "analysis.json").read_text())["drifts"])
        print(f"{copies * len(table):,} rows, {drifts} drifts: {seconds[-1]:.1f} s with a cold cache")
    if seconds[0] > MOST_SECONDS or seconds[1] > MOST_GROWTH * seconds[0]:
        sys.exit(f"Targets missed: {MOST_SECONDS} s, and {MOST_GROWTH}× that for ten times the rows.")


if __name__ == "__main__":
    main()
