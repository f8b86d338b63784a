"""Prints the JSON schema of `results.json`, which is published as docs/results.schema.json."""

import json
from typing import Any

from mmtlab.outputs.results import StudyResults
from mmtlab.storage import FORMAT


def create_results_schema() -> dict[str, Any]:
    schema = StudyResults.model_json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema} | {
        "properties": {"format": {"const": FORMAT}, **schema["properties"]},
        "required": ["format", *schema["required"]],
    }


if __name__ == "__main__":
    print(json.dumps(create_results_schema(), indent=1))
