"""Training rows that exceed `training.max_length`."""

import json

import pytest


def write_table(path, long_row_count):
    """Write 20 training rows. A long one has 81 words, and the next exactly 80."""
    word_counts = [81] * long_row_count + [80] + [3] * (19 - long_row_count)
    rows = [f"train,{n},{'dog ' * count},Hund {n}" for n, count in enumerate(word_counts)]
    path.write_text("\n".join(["split,image,en,de", *rows, "val,v,cat,Katze"]))
    return path


def test_data_check_counts_long_rows(tmp_path, mmtlab):
    table = write_table(tmp_path / "a.csv", 4)
    train = json.loads(mmtlab("data check --json --data", table))["splits"]["train"]
    assert (train["sentences"], train["left_out"], train["too_long"]) == (16, 4, 4)
    assert "16 sentences (4 more exceed training.max_length)" in mmtlab("data check --data", table)
    assert "max_length" not in mmtlab("data check --set training.max_length=81 --data", table)


@pytest.mark.parametrize("command", ["data check", "train --variant text"])
def test_corpus_of_mostly_long_rows_is_rejected(command, tmp_path, mmtlab, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error_message = mmtlab(command, "--data", write_table(tmp_path / "a.csv", 11), status=2)
    assert "11 of the 20 training sentences are longer than training.max_length=80" in error_message
