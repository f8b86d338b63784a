"""`StudyResults`, its published schema, and its data frame."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pandas as pd
import pytest
from pydantic import BaseModel

from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.results_schema import create_results_schema
from mmtlab.utils.errors import InputError

DOCS = Path(__file__).parents[1] / "docs"
STORED = Path(__file__).parent / "stored"
EARLIEST = STORED / "format-1" / "results.json"
SHEFFIELD, SPARSE, SWEEP = (
    STORED / "format-1-results" / name
    for name in ("0.7.0-sheffield.json", "0.7.0-sparse.json", "0.8.0-sweep.json")
)


def read_json(file):
    return json.loads(file.read_bytes())


def list_undeclared_keys(value):
    if isinstance(value, BaseModel):
        return [*value.model_extra, *list_undeclared_keys(vars(value))]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [key for item in items for key in list_undeclared_keys(item)]


def assert_declared_and_round_trips(file, tmp_path):
    jsonschema.validate(read_json(file), read_json(DOCS / "results.schema.json"))
    results = StudyResults.read(file)
    assert list_undeclared_keys(results) == []
    results.write(tmp_path / "copy.json")
    assert read_json(tmp_path / "copy.json") == read_json(file)


def test_published_schema_is_current():
    remedy = "Run: python -m mmtlab.outputs.results_schema > docs/results.schema.json"
    assert read_json(DOCS / "results.schema.json") == create_results_schema(), remedy


def test_schema_page_names_every_top_level_and_system_key():
    page, schema = (DOCS / "results-schema.md").read_text(), create_results_schema()
    keys = [*schema["properties"], *schema["$defs"]["SystemEntry"]["properties"]]
    assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize("file", [EARLIEST, SHEFFIELD, SPARSE, SWEEP], ids=lambda file: file.stem)
def test_stored_results_match_the_schema_and_round_trip(file, tmp_path):
    assert_declared_and_round_trips(file, tmp_path)


def test_new_results_match_the_schema_and_round_trip(finished_sweep, tmp_path):
    assert_declared_and_round_trips(finished_sweep[0] / "results.json", tmp_path)


def test_keys_of_a_later_release_are_preserved(tmp_path):
    record = read_json(EARLIEST)
    record["systems"][0]["added"] = [1]
    (file := tmp_path / "results.json").write_text(json.dumps(record))
    results = StudyResults.read(file)
    assert list_undeclared_keys(results) == ["added"]
    assert {"format": 1, **results.to_dict()} == record


@pytest.mark.parametrize("file", [EARLIEST, SHEFFIELD, SPARSE, SWEEP], ids=lambda file: file.stem)
def test_dataframe_has_a_row_per_system_seed_and_split(file):
    entries, frame = read_json(file)["systems"], StudyResults.read(file).to_dataframe()
    assert not frame.duplicated(["system", "seed", "split"]).any()
    for entry, row in zip(entries, frame.to_dict("records"), strict=True):
        expected = {"system": entry["name"], "seed": entry["seed"], "split": entry["split"]}
        expected |= {"pair": "en-de", **entry["scores"], **entry.get("image_use", {})}
        assert {column: row[column] for column in expected} == expected
    assert frame["seed"].dtype == pd.Int64Dtype()


def test_missing_or_damaged_results_raise_input_error(tmp_path):
    with pytest.raises(InputError, match=r"has no results\.json"):
        OutputDirectory(tmp_path).read_results()
    record = read_json(EARLIEST)
    del record["systems"][0]["scores"]
    (tmp_path / "results.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"results\.json is damaged \(systems\.0\.scores"):
        OutputDirectory(tmp_path).read_results()


def test_reading_results_imports_neither_torch_nor_mlflow():
    script = f"""
import sys
from pathlib import Path
from mmtlab.outputs.directory import OutputDirectory
OutputDirectory(Path({str(EARLIEST.parent)!r})).read_results().to_dataframe()
assert not {{"torch", "mlflow", "ray"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
