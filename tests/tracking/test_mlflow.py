import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from helpers import TINY_ARGUMENTS, build_mmtlab_command, read_mlflow_runs, read_results, run_mmtlab
from mmtlab.tracking.tracker import RunRecord, Tracker
from mmtlab.training.progress import RunState

STORED_BUNDLE = Path(__file__).parents[1] / "stored" / "format-1" / "model"
LOAD_AND_TRANSLATE = """
import json, pathlib, sys
import mlflow, pandas, PIL.Image
from mlflow.pyfunc import scoring_server

model, corpus = mlflow.pyfunc.load_model(sys.argv[1]), pathlib.Path(sys.argv[2])
names = (corpus / "image_splits/test.txt").read_text().split()
sources = (corpus / "raw/test.en").read_text().splitlines()
paths = [str(corpus / "images" / name) for name in names]
first_row = {"source": sources[:1], "image": paths[:1]}

def post(body):
    schema = model.metadata.get_input_schema()
    reply = scoring_server.invocations(json.dumps(body), "application/json", model, schema)
    return json.loads(reply.response)["predictions"]

print(json.dumps({
    "signature": model.metadata.signature.to_dict(),
    "translations": model.predict({"source": sources, "image": paths}),
    "first_row": [
        model.predict(first_row),
        model.predict(pandas.DataFrame(first_row, index=[7])),
        model.predict(first_row | {"image": [pathlib.Path(paths[0]).read_bytes()]}),
        model.predict(first_row | {"image": [PIL.Image.open(paths[0])]}),
        post({"inputs": first_row}),
        post({"dataframe_records": [{"source": sources[0], "image": paths[0]}]}),
    ],
}))
"""


def test_logged_ensemble_has_a_signature_and_reproduces_its_translations(finished_sweep, corpus):
    output_directory, _ = finished_sweep
    systems = read_results(output_directory)["systems"]
    [entry] = [e for e in systems if (e["name"], e["split"]) == ("ensemble", "test")]
    environment = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{output_directory}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    command = [sys.executable, "-c", LOAD_AND_TRANSLATE, f"runs:/{entry['run']}/ensemble", corpus]
    result = json.loads(subprocess.check_output(command, env=os.environ | environment))
    expected = (output_directory / entry["hypotheses"]).read_text().splitlines()
    assert result["translations"] == expected
    assert result["first_row"] == [expected[:1]] * 6
    assert len(set(expected)) > 5
    inputs, [output] = (json.loads(result["signature"][side]) for side in ("inputs", "outputs"))
    required = {column["name"]: column["required"] for column in inputs}
    assert required == {"source": True, "image": False, "features": False}
    assert inputs[0]["type"] == output["type"] == "string"
    suffixes = {path.suffix for path in output_directory.glob("mlartifacts/**/*")}
    assert not suffixes & {".pkl", ".pt", ".pth"}


def test_signature_accepts_precomputed_features(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's code directory
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    record = RunRecord("key", "run", RunState.FINISHED, bundle=STORED_BUNDLE)
    Tracker(tmp_path, "experiment", "sweep").sync_run(record)
    from mlflow.pyfunc import load_model

    model = load_model(str(next(tmp_path.rglob("MLmodel")).parent))
    blue_on_white = np.array([[0, 0, 1, 0, 0, 1, 0]], np.float16)
    for features in (list(blue_on_white), blue_on_white.tolist()):
        table = {"source": ["A small circle lies on the left."], "features": features}
        assert model.predict(table) == ["ein kleiner blauer kreis auf weißem grund liegt links ."]


@pytest.mark.slow
def test_ui_serves_a_study_and_accepts_runs_over_http(corpus, tmp_path):
    served_directory = tmp_path / "served"
    run_mmtlab("train --variant text --data", corpus, *TINY_ARGUMENTS, "--out", served_directory)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = build_mmtlab_command("ui", served_directory, "--port", port, "--no-browser")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            assert address in ui.stdout.readline()
            query = (
                f"{address}/api/2.0/mlflow/runs/get?run_id={read_results(served_directory)['run']}"
            )
            assert json.load(urllib.request.urlopen(query))["run"]["info"]["status"] == "FINISHED"
            run_mmtlab(
                "train --variant text --data",
                corpus,
                *TINY_ARGUMENTS,
                "--out",
                tmp_path / "remote",
                env={"MLFLOW_TRACKING_URI": address, "MLFLOW_EXPERIMENT_NAME": "over http"},
            )
        finally:
            ui.send_signal(signal.SIGTERM)
    assert not (tmp_path / "remote" / "mlflow.db").exists()
    assert read_results(tmp_path / "remote")["run"] in [
        run.info.run_id for run in read_mlflow_runs(served_directory)[1]
    ]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
