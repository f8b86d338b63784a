"""File names and JSON keys are a stored format, and dataclass fields are its keys.

stored_keys.txt has a line per file and per key. Add lines for what a release adds. Removing or
changing a line breaks the directories that users have, unless the reader also accepts the old form.
"""

import json
import re
from pathlib import Path

import pyarrow.parquet as pq

SNAPSHOT = Path(__file__).with_name("stored_keys.txt")
THIRD_PARTY_PATHS = ("mlflow.db", "mlartifacts/", "logs/")


def list_json_keys(value, prefix=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}/{key}"
            if key != "links":  # whose keys are titles in the report
                yield from list_json_keys(item, f"{prefix}/{key}")
    elif isinstance(value, list):
        for item in value:
            yield from list_json_keys(item, f"{prefix}[]")


def list_file_keys(file):
    if file.suffix in (".json", ".checksum"):
        return list_json_keys(json.loads(file.read_bytes()))
    if file.suffix == ".parquet":
        schema = pq.read_schema(file)
        return [*schema.names, *(f"metadata/{key.decode()}" for key in schema.metadata)]
    return []


def list_stored_keys(directory):
    """Return a line per file and per key, with `*` for each name that varies between studies."""
    lines = set()
    for file in filter(Path.is_file, directory.rglob("*")):
        path = file.relative_to(directory).as_posix()
        if not path.startswith(THIRD_PARTY_PATHS):
            path = re.sub(r"^(runs|models|studies)/[^/.]+", r"\1/*", path)
            path = re.sub(r"[0-9a-f]{16,}|(?<=member-)\d+", "*", path)
            lines |= {path, *(f"{path} {key}" for key in list_file_keys(file))}
    return lines


def test_stored_file_names_and_keys_match_the_snapshot(mmtlab, small_corpus, tmp_path):
    cache, sweep, retraining = tmp_path / "cache", tmp_path / "sweep", tmp_path / "retraining"
    options = ["--data", small_corpus, "--preset demo --epochs 1 --set", f"cache={cache}"]
    sweep_options = "--variants text img_d --trials 1 --seeds 2 --phrase-based"
    mmtlab("sweep", *options, sweep_options, "--out", sweep)
    mmtlab("retrain", *options, "--variants img_d --out", retraining)

    actual = list_stored_keys(sweep) | list_stored_keys(retraining)
    actual |= {f"CACHE/features/{line}" for line in list_stored_keys(cache / "features")}
    expected = set(SNAPSHOT.read_text().splitlines())
    assert not expected - actual, "No longer stored:\n" + "\n".join(sorted(expected - actual))
    assert not actual - expected, f"Add to {SNAPSHOT}:\n" + "\n".join(sorted(actual - expected))
