import pandas as pd
import pytest

from gpssm_ppl.data.files import atomic_path, check_writable, write_table
from gpssm_ppl.data.tables import read_csv


def test_a_file_appears_only_when_whole_with_normal_permissions(tmp_path):
    path, plain = tmp_path / "fit.nc", tmp_path / "plain"
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert not path.exists()
    plain.touch()
    assert (path.read_text(), path.stat().st_mode) == ("new", plain.stat().st_mode)


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "fit.nc"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path, overwrite=True) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    path = tmp_path / "fit.nc"
    with pytest.raises(FileExistsError, match="overwrite=True"), atomic_path(path) as temporary:
        temporary.write_text("ours")
        path.write_text("theirs")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_unusable_paths_are_found_before_the_work(tmp_path):
    with pytest.raises(IsADirectoryError):
        check_writable(tmp_path, overwrite=True)
    with pytest.raises(FileNotFoundError, match="no folder"):
        check_writable(tmp_path / "absent" / "fit.nc")


def test_formulas_stay_text_and_numbers_are_untouched(tmp_path):
    path = tmp_path / "table.csv"
    frame = pd.DataFrame(
        {"=1+1": [-0.1, 2.0], "<script>": ["@sum", -3], "kind": pd.Categorical(["+a", "b"])},
        pd.Index(["-x", "ok"], name="=name"),
    )
    write_table(frame, path)
    assert path.read_text().splitlines() == [
        "'=name,'=1+1,<script>,kind",
        "'-x,-0.1,'@sum,'+a",
        "ok,2.0,-3,b",
    ]
    assert read_csv(path, "=1+1").to_frame().to_dict("list") == {"=1+1": [-0.1, 2.0]}
    write_table(pd.DataFrame({"a": [1]}), path, overwrite=True)
    assert path.read_text() == "a\n1\n"
