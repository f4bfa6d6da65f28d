import gzip
import itertools

import numpy as np
import pandas as pd
import pytest

import dare

CLEAN = "method,n,replicate,risk\n" + "".join(
    f"{method},{n},{r},{scale * (1 + r / 10) / n**0.5:.5f}\n"
    for method, scale in (("krr", 1), ("knn", 2))
    for n in (500, 1000, 2000)
    for r in (0, 1)
)


def read(tmp_path, text, name="t.csv", **options):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return dare.read_curves(tmp_path / name, **options)


def contents(curves):
    return {
        name: sorted(zip(rows["n"], rows["risk"], strict=True)) for name, rows in curves.items()
    }


VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace(";1000", ";1.000")
    .replace(";2000", ";2.000"),
    "quoted thousands": CLEAN.replace(",1000", ',"1,000"'),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "headers": CLEAN.replace("method,n,replicate,risk", " Method , Sample Size,SEED, Test-MSE "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Mean risk against n, by method\n\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "reversed": "\n".join([CLEAN.split()[0], *CLEAN.split()[:0:-1]]),
    "two files joined": CLEAN.replace("knn,500,0", "method,n,replicate,risk\nknn,500,0"),
    "a label in capitals": CLEAN.replace("krr,1000,0", "KRR,1000,0"),
    "full width": CLEAN.replace("krr,1000,0", "ｋｒｒ,１０００,0"),
    "units and a total": CLEAN.replace("risk\n", "risk\n,count,,y²\n") + "Total,14000,6,0.7\n",
    "a row commented out": CLEAN + "#krr,4000,0,0.9\n# knn,4000,0,0.9\n",
    "a title with numbers": "Run,3,of,5\nn = 500 to 2000\n" + CLEAN,
    "suffixes": CLEAN.replace(",1000", ",1k").replace(",500", ",0.5k"),
    "R's row names": "".join(
        f"{i or ''} {line.replace(',', ' ')}\n" for i, line in enumerate(CLEAN.split())
    ),
    "Markdown": "".join(
        f"| {line.replace(',', ' | ')} |\n" + "|:--|--:|--:|--:|\n" * (not i)
        for i, line in enumerate(CLEAN.split())
    ),
    "index and seconds": "".join(
        f"{i or ''},{line},{i / 7 or 'seconds'}\n" for i, line in enumerate(CLEAN.split())
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_files_read_like_the_clean_one(tmp_path, name):
    clean = read(tmp_path, CLEAN)
    assert dare.fit_rate(clean["knn"]).slope == pytest.approx(-0.5, abs=1e-3)
    assert contents(read(tmp_path, VARIANTS[name])) == contents(clean)


def test_parquet(tmp_path):
    clean = read(tmp_path, CLEAN)
    pd.read_csv(tmp_path / "t.csv").set_index("method").to_parquet(tmp_path / "t.parquet")
    assert contents(dare.read_curves(tmp_path / "t.parquet")) == contents(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n,risk\n1,0.5\n2,0\n", "row 3: risk is 0"),
        ("n,risk\n1,-2\n2,1\n", "row 2: risk is -2"),
        ("n,risk\n1,0.5\n\n2,\n", "row 4: risk is missing"),
        ("n,risk\n1,0.5\n2,3%\n", "row 3: risk is '3%'"),
        ("n,risk\n1,0,5\n2,0,4\n", "row 2 has 3 cells"),
        ("n;risk\n1;0,5\n2;0.4\n", "like the others"),
        ("n;risk\n10;1,250\n20;1,125\n", "may mean 1250 or 1.25"),
        ("n,mse,error\n1,1,1\n", "could each be risk"),
        ("count,value\n1,1\n", "no column 'n' among: count, value"),
        ("n,risk,k\n1,1,1\n2,1,1\n1,1,2\n2,1,2\n", "'k' may or may not name curves"),
        (CLEAN.replace("knn", "KRR"), "only in letter case"),
        ("n,risk\n1,1\n2,1\nn,risk\n1,2\n2,3\n", "blocks 'from row 1', 'from row 4'"),
        ("n,risk,gpu\n1,1,a\n2,1,a\n4,1,b\n8,1,b\n", "--by gpu if it does"),
        ("n,train_mse\n1,1\n2,1\n", "give --risk-column train_mse"),
        (CLEAN.replace("krr,1000,0", ",1000,0"), "row 4: method is missing"),
        (bytes(range(256)), "save it as UTF-8"),
        ("", "empty"),
        ("n,risk\n", "no rows"),
    ],
)
def test_doubtful_files_get_a_message_with_the_place(tmp_path, text, message):
    with pytest.raises(dare.InputError, match=message):
        list(map(dare.fit_rate, read(tmp_path, text).values()))


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        *itertools.product(
            ["β=1", "√n", "Gölö-Suçsédî", "神经网络"], ["utf-8", "utf-8-sig", "utf-16"]
        ),
        ("Matérn", "cp1252"),
    ],
)
def test_a_label_keeps_its_letters(tmp_path, label, encoding):
    assert set(read(tmp_path, CLEAN.replace("krr", label).encode(encoding))) == {label, "knn"}


def test_options_settle_what_is_ambiguous(tmp_path):
    text = "count;value;k\n10;1,250;1\n20;1,125;1\n10;2,500;2\n20;2,250;2\n"
    options = {"n": "Count", "risk": "value", "decimal": ","}
    assert contents(read(tmp_path, text, by=["k"], **options))["k=2"] == [(10, 2.5), (20, 2.25)]
    assert dare.fit_rate(read(tmp_path, text, replicate="k", **options)["t"]).mean_risk == [
        1.875,
        1.6875,
    ]


def test_workbooks_and_gzip(tmp_path):
    clean = contents(read(tmp_path, CLEAN))
    assert contents(read(tmp_path, gzip.compress(CLEAN.encode()), "t.csv.gz")) == clean
    table = pd.read_csv(tmp_path / "t.csv")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame(["Only a remark"]).to_excel(
            book, sheet_name="about", header=False, index=False
        )
        table.to_excel(book, sheet_name="risks", startrow=2, startcol=1)
    assert contents(dare.read_curves(tmp_path / "t.xlsx")) == clean
    with pd.ExcelWriter(tmp_path / "t.xlsx", mode="a") as book:
        table.head(6).to_excel(book, sheet_name="krr")
    with pytest.raises(dare.InputError, match="risks, krr; choose one with --sheet"):
        dare.read_curves(tmp_path / "t.xlsx")
    assert list(dare.read_curves(tmp_path / "t.xlsx", sheet="krr")) == ["krr"]
    for name in "u.xlsx", "u.csv.gz":
        with pytest.raises(dare.InputError, match="is not a"):
            read(tmp_path, CLEAN, name)


def test_a_small_archive_of_a_huge_table_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(dare.reading, "MAX_BYTES", 2**20)
    with pytest.raises(dare.InputError, match="past the limit of 1 MB"):
        read(tmp_path, gzip.compress(b"1,2\n" * 2**20), "t.csv.gz")


@pytest.mark.parametrize("header", ["n seconds risk", "n,seconds,risk", "A title\nn seconds risk"])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_savetxt(tmp_path, header, delimiter):
    rows = [(100, 7, 0.5), (200, 9, 0.25), (400, 8, 0.125)]
    np.savetxt(tmp_path / "t.txt", rows, header=header, delimiter=delimiter)
    assert contents(dare.read_curves(tmp_path / "t.txt")) == {"t": [(n, r) for n, _, r in rows]}


@pytest.mark.parametrize("header", ["method,100,400", "method,n=100,n=400"])
def test_sizes_in_the_header(tmp_path, header):
    curves = read(tmp_path, f"{header}\na,0.4,0.2\nb,0.4,0.1\n", wide=True)
    assert contents(curves) == {"a": [(100, 0.4), (400, 0.2)], "b": [(100, 0.4), (400, 0.1)]}


def test_a_setting_divides_curves_and_an_outcome_does_not(tmp_path):
    def names(column):
        rows = (
            f"{n},{seed},{(1 + seed) / n},{column(n, seed)}" for n in (1, 2, 4) for seed in range(4)
        )
        return list(read(tmp_path, "\n".join(["n,seed,mse,other", *rows])))

    assert names(lambda n, seed: 8 << seed // 2) == ["other=8", "other=16"]
    assert names(lambda n, seed: 10 + (n + seed) % 3) == ["t"]
    assert names(lambda n, seed: 16 * n) == ["t"]


def test_a_wide_table_may_have_gaps_spreads_and_settings(tmp_path):
    text = "beta,n,a,a std,b\n1,1,.8,.1,.6\n1,2,.4,.1,.3\n1,4,.2,.1,\n2,1,.9,.1,.5\n2,2,.3,.1,.2\n"
    curves = contents(read(tmp_path, text, wide=True))
    assert list(curves) == ["beta=1, a", "beta=1, b", "beta=2, a", "beta=2, b"]
    assert curves["beta=1, b"] == [(1, 0.6), (2, 0.3)]


def test_decomposed_accents_in_a_workbook_are_composed(tmp_path):
    table = pd.DataFrame({"method": "Mate\u0301rn", "n": [1, 2], "risk": [0.5, 0.25]})
    table.to_excel(tmp_path / "t.xlsx", index=False)
    assert list(dare.read_curves(tmp_path / "t.xlsx")) == ["Mat\u00e9rn"]
