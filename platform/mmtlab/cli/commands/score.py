"""`mmtlab score`."""

import json
from argparse import Namespace
from dataclasses import asdict

from mmtlab.api.scoring import score_translations
from mmtlab.storage import parse_storage_path


def run_command(options: Namespace) -> None:
    scores = score_translations(
        options.hyp,
        list(map(parse_storage_path, options.ref)),
        options.lang,
        metrics=options.metric,
        case=options.case or "lower",
        meteor_resources=options.meteor_resources,
    )
    if options.json:
        print(json.dumps({name: asdict(score) for name, score in scores.items()}))
    else:
        width = 1 + max(4, *map(len, scores))
        for name, score in scores.items():
            print(f"{name:{width}}{score.score:6.2f}  {score.signature}")
