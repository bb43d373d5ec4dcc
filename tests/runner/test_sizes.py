import pytest

import gpssm_ppl as gp
from gpssm_ppl.data import limits


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 1000}),
        ("5:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_a_containers_cap_is_the_memory_limit(tmp_path, monkeypatch, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    caps = limits._caps(tmp_path)
    monkeypatch.setattr(limits, "_caps", lambda root: caps)
    limits.check_memory("This", 1000)
    with pytest.raises(ValueError, match="GB of memory"):
        limits.check_memory("This", 1001)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gp.sbc(gp.GPSSM(), "pgas", replicates=10**8), "100,000,000 fits"),
        (lambda: gp.run_cells(dict, {"n": range(9)}, workers=9), "9 workers"),
        (lambda: gp.run_cells(dict, {"n": range(10**6)}), "1,000,000 cells would need"),
        (
            lambda: gp.run_study({"system": "kink", "length": 2000}, None, "pgas", 10**5),
            "data would",
        ),
    ],
)
def test_work_too_large_for_a_gigabyte_is_refused(monkeypatch, call, cause):
    monkeypatch.setattr(limits, "_caps", lambda root: [10**9])
    with pytest.raises(ValueError, match=cause):
        call()
