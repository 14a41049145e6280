import numpy as np
import pandas as pd
import pytest

import whiteout_jax as wj
from whiteout_jax.data import tables

CLEAN = """size,tiny,colour,label
1.5,1e-09,red,yes
-2.25,,blue,no
1200.5,3.5e-09,None,no
,2e-09,,yes
"""
# Sorted by label, then columns: size, tiny, None, blue, red.
EXPECTED = [
    [-2.25, np.nan, 0, 1, 0],
    [1200.5, 3.5e-9, 1, 0, 0],
    [1.5, 1e-9, 0, 0, 1],
    [np.nan, 2e-9, np.nan, np.nan, np.nan],
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "grouped thousands": GERMAN.replace("1200,5", "1.200,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "Trial results\n\n" + CLEAN,
    "padded title": "Trial results,,,\n" + CLEAN,
    "missing words": CLEAN.replace(",,b", ",NA,b").replace("\n,", "\n?,").replace(",,y", ",n/a,y"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": CLEAN.replace("red", '"red"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "upper-case header": CLEAN.replace("label", "LABEL"),
}


def load(tmp_path, text, columns=(), **form):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    frame = wj.read_table(path, wj.Format(**form), ["label"])
    return wj.Problem.from_table(frame, **{"target": "label", **dict(columns)})


def assert_is_the_clean_table(problem):
    order = np.lexsort((problem.x[:, 0], problem.y))
    np.testing.assert_array_equal(problem.x[order], EXPECTED)
    assert problem.classes == ["no", "yes"]


@pytest.mark.parametrize("name", SAME)
def test_saved_forms_give_the_same_table(tmp_path, name):
    assert_is_the_clean_table(load(tmp_path, SAME[name]))


def test_workbooks_and_parquet_give_the_same_table(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    frame = pd.read_csv(tmp_path / "a.csv", keep_default_na=False, na_values=[""])
    frame.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.XLSX", engine="openpyxl") as book:
        frame[:1].to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    for name in ("a.parquet", "a.XLSX"):
        table = wj.read_table(tmp_path / name, wj.Format(sheet="data"))
        assert_is_the_clean_table(wj.Problem.from_table(table, "label"))
    with pytest.raises(ValueError, match=r"sheets \['Notes', 'Data'\]"):
        wj.read_table(tmp_path / "a.XLSX")


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("Exported,2024\n" + CLEAN, "--skip-rows", {"skip_rows": 1}),
        (CLEAN.replace(",,blue", ",lost,blue"), "row 3 has 'lost'", {"missing": ["lost"]}),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("-2.25", '"-2.25"'), None, {}),
        (CLEAN.replace("1.5,", '"1,5",'), "decimals or thousands", None),
        (CLEAN.replace("1.5,", "1.5%,").replace("-2.25", "$2"), "row 2 has '1.5%'", None),
        (CLEAN.replace("1.5,", "inf,"), "infinity in row 2", None),
        (CLEAN.replace(",blue", ""), "row 3 has 3 cells", None),
        (CLEAN.replace("tiny", "size"), "two columns named 'size'", None),
        (CLEAN.replace("tiny", ""), "column 2 has no name", None),
        (CLEAN.replace("red,yes", "red,YES"), "both 'YES' and 'yes'", None),
        (CLEAN + "Total,6.5e-09,,\n", "row 6 is a summary", None),
        (CLEAN.replace("red,yes", "red,yes."), "both 'yes' and 'yes.'", None),
        (CLEAN.replace("yes", "no"), "only one class", None),
        (CLEAN.replace("label", "lable"), "no column 'label'.*'lable'", None),
        (CLEAN.split("\n")[0], "no rows", None),
        ("", "empty", None),
        (CLEAN.replace("blue,no", 'blue,"no'), "row 3 has a stray or open quote", None),
        (CLEAN.encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}),
        (CLEAN.replace(",,blue", ",-999.0,blue"), None, {"missing": ["-999"]}),
    ],
)  # fmt: skip
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, text, message, remedy):
    if message:
        with pytest.raises(ValueError, match=message):
            load(tmp_path, text)
    if remedy is not None:
        assert_is_the_clean_table(load(tmp_path, text, **remedy))


def test_a_comma_before_three_digits_needs_the_decimal_mark(tmp_path):
    text = "a;label\n1,234;x\n5,678;y\n"
    with pytest.raises(ValueError, match="'1,234' may mark decimals or thousands"):
        load(tmp_path, text)
    assert load(tmp_path, text, decimal=",").x.ravel().tolist() == [1.234, 5.678]
    assert load(tmp_path, text, decimal=".").x.ravel().tolist() == [1234, 5678]


def test_a_row_of_numbers_is_a_header_only_beside_the_target(tmp_path):
    text = "400,410,label\n0.5,1.5,a\n2.5,3.5,b\n"
    assert list(load(tmp_path, text).features.columns) == ["400", "410"]
    with pytest.raises(ValueError, match="--no-header"):
        load(tmp_path, text.partition("\n")[2])
    assert load(tmp_path, text.partition("\n")[2], {"target": "3"}, header=False).x.shape == (2, 2)


def test_libras_reads_as_published(data_dir):
    table = wj.read_table(data_dir / "libras/movement_libras.data", wj.Format(header=False))
    problem = wj.Problem.from_table(table, "91")
    assert problem.x.shape == (330, 90) and problem.weight.sum() == 360
    assert len(problem.classes) == 15


def test_identifiers_are_not_learnt_from_and_repeated_ones_stop_the_run(rng):
    frame = pd.DataFrame({"x": rng.normal(size=40), "y": rng.normal(size=40), "n": np.arange(40)})
    frame["code"] = [f"K{i}" for i in range(40)]
    frame["PatientID"] = np.arange(40) // 4
    with pytest.raises(ValueError, match="--groups PatientID"):
        wj.Problem.from_table(frame, "y")
    grouped = wj.Problem.from_table(frame, "y", groups="patientid")
    assert list(grouped.features.columns) == ["x"] and grouped.classes is None
    assert np.bincount(grouped.units).tolist() == [4] * 10
    kept = wj.Problem.from_table(frame, "y", ignore=["PatientID"], keep=["n"])
    assert list(kept.features.columns) == ["x", "n"]


@pytest.mark.parametrize("name", ["subject#", "Subject_index", "patient_nbr", "subj", "Sample No."])
def test_subjects_are_noticed_by_many_names_and_in_a_parquet_index(name, tmp_path, rng):
    frame = pd.DataFrame({name: np.arange(8) // 2, "x": rng.random(8), "y": rng.random(8)})
    frame.set_index(name).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="its values repeat"):
        wj.Problem.from_table(wj.read_table(tmp_path / "t.parquet"), "y")


def test_a_row_number_with_gaps_is_still_one(rng):
    frame = pd.DataFrame({"No": np.arange(40), "x": rng.random(40), "y": rng.random(40)})
    frame.loc[[7, 20], "y"] = np.nan
    assert list(wj.Problem.from_table(frame, "y").features.columns) == ["x"]


def test_invisible_differences_make_no_new_category(tmp_path):
    text = "town,label\nS\u00e3o Paulo,a\nSa\u0303o\u00a0Paulo,b\nRio,a\n"
    assert load(tmp_path, text).features.columns == {"town": ["Rio", "S\u00e3o Paulo"]}


def test_words_that_only_look_special_can_be_data(tmp_path):
    text = "quality,x,label\nGood,1.5,NA\nPoor,2.5,EU\nAverage,7,AS\n"
    assert load(tmp_path, text, {"categorical": ["label"]}).classes == ["AS", "EU", "NA"]
    (tmp_path / "row.csv").write_text("1.250;;3\n")
    assert wj.read_table(tmp_path / "row.csv", wj.Format(header=False)).shape == (1, 3)
    with pytest.raises(ValueError, match="point in"):
        wj.read_table(tmp_path / "row.csv", wj.Format(header=False, usual_decimal=","))


def test_the_task_is_inferred_and_can_be_overridden(rng):
    frame = pd.DataFrame({"x": rng.normal(size=40), "grade": np.arange(40) % 3})
    assert wj.Problem.from_table(frame, "grade").classes == ["0", "1", "2"]
    assert wj.Problem.from_table(frame, "grade", task="regression").classes is None


def test_input_past_the_limits_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="limits are 100,000 rows"):
        wj.Problem.from_arrays(np.zeros((100_001, 1)), np.zeros(100_001), task="regression")
    monkeypatch.setattr(tables, "MOST_BYTES", 10)
    with pytest.raises(ValueError, match="limit"):
        load(tmp_path, CLEAN)
