"""The loader module that `mlflow.pyfunc.load_model` imports for a logged bundle."""

from typing import Any

import pandas as pd

from mmtlab.decoding.bundle import Bundle
from mmtlab.utils.errors import InputError


class BundleModel:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Translate a table with the column `source`, and either `image` or `features`."""
        table = pd.DataFrame(model_input)
        if "source" not in table:
            raise InputError("The input needs a column `source`, with one sentence in each row.")
        if len(table) == 1 and any(
            isinstance(table[name].iloc[0], list) for name in ("source", "image") if name in table
        ):
            # MLflow's schema enforcement converts a dict of lists of strings to a single row.
            table = pd.DataFrame(table.iloc[0].to_dict())
        return self._bundle.translate(
            table["source"],
            images=table.get("image"),
            features=[table["features"]] if "features" in table else (),
        )


def _load_pyfunc(data_path: str) -> BundleModel:  # the name that MLflow calls
    return BundleModel(Bundle.load(data_path))
