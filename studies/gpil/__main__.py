"""GPIL's Table 1, with our other backends added, and its figure of the learned functions."""

from studies import common
from studies.gpil import table

METHODS = (*table.BASELINES, *table.RIVALS, "gpil", "variational", "frigola", "pgas")
QUICK_METHODS = ("TIM", *table.RIVALS, "gpil")


def main() -> None:
    given = common.arguments(
        __doc__, ("sinusoid", "whistler"), methods=METHODS, quick_methods=QUICK_METHODS
    )
    for part in given.parts:
        real = part == "whistler"
        if real and (given.quick or given.data_dir is None):
            print("Whistler is left out: it needs --data-dir, and has no quick setting.")
            continue
        cells = {
            "folder": [str(given.data_dir) if real else None],
            # The paper has no GPDM row for snowfall either: each step costs the cube of the rows.
            "method": [name for name in given.methods if not (real and name.startswith("GPDM"))],
            "seed": range(1 if real else given.seeds),
            "quick": [given.quick],
            "out": [str(given.out)],
        }
        found = common.run(table.rows, cells, given).drop(columns=["folder", "quick"])
        common.publish(common.over_seeds(found, "row", ranged="nll"), f"gpil_{part}", given)


if __name__ == "__main__":
    main()
