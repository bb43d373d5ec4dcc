"""Cundy's experiments. The cart-pole and Bouc-Wen are slow, and take one seed for every five."""

from collections.abc import Callable

from studies import common
from studies.cundy import mechanics, one_state
from studies.cundy.scoring import BOUND

PARTS = ("noises", "limit", "cartpole", "bouc_wen", "state_count")
METHODS = ("variational", "frigola", "gpil", "pgas")


def main() -> None:
    given = common.arguments(__doc__, PARTS, methods=METHODS)
    seeds, few_seeds = range(given.seeds), range(-(-given.seeds // 5))
    methods, out = [[*given.methods, BOUND, "gp-narx"]], [str(given.out)]

    def study(name: str, function: Callable, rows: list[str], **cells: object) -> None:
        table = common.run(function, cells | {"quick": [given.quick]}, given).drop(columns="quick")
        common.publish(common.over_seeds(table, rows), f"cundy_{name}", given)

    if "noises" in given.parts:
        cells = {"noise": one_state.NOISES, "methods": methods, "seed": seeds}
        study("noises", one_state.two_noises, ["noise", "method"], **cells)
        one_state.figure(given.quick).savefig(given.out / "cundy_kink.png")
    if "limit" in given.parts:
        models = list(one_state.LIMITED_MODELS)[: 1 if given.quick else None]
        study("limit", one_state.limited_noise, ["model"], model=models, seed=seeds)
    if "cartpole" in given.parts:
        systems = ["cartpole_reduced", "cartpole"][: 1 if given.quick else None]
        cells = {"system": systems, "methods": methods, "seed": few_seeds, "out": out}
        study("cartpole", mechanics.cartpole, ["system", "method"], **cells)
    if "bouc_wen" in given.parts:
        methods = [["pooled", *given.methods, "linear", "gp-narx"]]
        study("bouc_wen", mechanics.bouc_wen, ["method"], methods=methods, seed=few_seeds, out=out)
    if "state_count" in given.parts:
        systems = ["bouc_wen"] if given.quick else mechanics.STATE_COUNTS
        cells = {"system": systems, "seed": few_seeds}
        study("state_count", mechanics.state_count, ["system", "state_dim"], **cells)


if __name__ == "__main__":
    main()
