"""Imported by the fork server of `processes.py`: the libraries that most commands import."""

import gc
import importlib
import sys

LIBRARIES = (
    "mmtlab.tracking",  # first, since it sets variables that MLflow reads on import
    *("mlflow.pyfunc", "mlflow.store.tracking.sqlalchemy_store"),
    *("boto3", "jinja2", "optuna", "pandas", "pyarrow.parquet", "sacrebleu", "sacremoses"),
    *("matplotlib.figure", "matplotlib.backends.backend_svg", "rich.live", "rich.table"),
    *("scipy.stats", "timm", "torch._dynamo"),
)

gc.disable()
for name in LIBRARIES:
    importlib.import_module(name)
for name in [name for name in sys.modules if name.partition(".")[0] == "mmtlab"]:
    del sys.modules[name]
gc.freeze()
gc.enable()
