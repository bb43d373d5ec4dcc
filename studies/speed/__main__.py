"""Times in seconds and peak memory. Run it on an otherwise idle machine."""

import pandas as pd

import gpssm_ppl as gp
from studies import common
from studies.speed import interfaces, ratios
from studies.speed.clock import driven_chain, in_new_process

PARTS = ("psi", "svi", "nuts", "workers", "scaling", "python", "shell")
FAST = ["variational", "frigola", "gpil"]
# Rows, states, inducing inputs, sequences and backends.
SIZES = [
    (100, 1, 20, 1, [*FAST, "pgas"]),
    (250, 4, 20, 1, FAST),
    (250, 8, 20, 1, FAST),
    (250, 2, 100, 1, FAST),
    (4000, 2, 20, 200, FAST),
    (100_000, 4, 20, 1, FAST[:2]),
]


def ratio_table(parts: list[str], quick: bool) -> pd.DataFrame:
    rows = {}
    if "psi" in parts:
        for size in [(2, 1, 5, 20)] if quick else [(4, 1, 30, 400), (6, 2, 50, 400)]:
            rows[f"psi {size}"] = ratios.psi(*size)
    if "svi" in parts:
        kink = gp.simulate("kink", 60 if quick else 600).data
        rows["svi, kink"] = ratios.against_svi(kink, 1, 250 if quick else 10_000)
        if not quick:
            rows["svi, 2 states"] = ratios.against_svi(driven_chain(300, 2, 0), 2, 10_000)
    if "nuts" in parts and not quick:
        for variance in (0.008, 0.08):
            rows[f"nuts, R = {variance}"] = ratios.against_nuts(variance)
    if "workers" in parts and not quick:
        rows["two workers"] = interfaces.two_workers(200)
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table.assign(ratio=table["theirs"] / table["ours"]) if rows else table


def call_table(quick: bool) -> pd.DataFrame:
    sizes = [(60, 1, 8, 1, FAST[:1])] if quick else SIZES
    columns = {str(size[:4]): in_new_process(interfaces.python_calls, *size) for size in sizes}
    return pd.DataFrame(columns)


def main() -> None:
    given = common.arguments(__doc__, PARTS)
    if len(table := ratio_table(given.parts, given.quick)):
        common.publish(table, "speed_ratios", given)
    if "scaling" in given.parts and not given.quick:
        rows = {
            (backend, length): in_new_process(interfaces.one_iteration, backend, length, 4)
            for backend in FAST[:2]
            for length in (1000, 10_000, 100_000)
        }
        common.publish(pd.DataFrame.from_dict(rows, orient="index"), "speed_scaling", given)
    if "python" in given.parts:
        common.publish(call_table(given.quick), "speed_calls", given)
        if not given.quick:
            jobs = in_new_process(interfaces.whole_jobs, 100, 20, FAST)
            common.publish(pd.Series(jobs).to_frame("seconds"), "speed_jobs", given)
    if "shell" in given.parts:
        common.publish(interfaces.shell_calls(given.quick), "speed_shell", given)


if __name__ == "__main__":
    main()
