"""A stored evaluation whose figures are chosen by the test."""

from mmtlab.outputs import evaluation as records
from mmtlab.outputs.results import DifferenceEntry

SIGNATURES = {
    "bleu": "nrefs:1|case:lc|tok:none|version:2.6.0",
    "ter": "nrefs:1|tok:tercom",
    "contrastive_accuracy": "perplexity|ties:wrong",
    "generation_accuracy": "chrf|ties:half",
}


def create_difference(difference, margin, p_value):
    low, high = difference - margin, difference + margin
    return DifferenceEntry(difference=difference, low=low, high=high, p_value=p_value, detectable=1)


def create_metric(*scores, **fields):
    mean = sum(scores) / len(scores)
    return records.MetricEntry(score=mean, low=mean - 1, high=mean + 1, scores=scores, **fields)


def create_system(name, test_sets, baseline=None):
    return records.EvaluatedSystem(
        name=name,
        description=name,
        seeds=[None],
        reads_images=bool(baseline),
        baseline=baseline,
        control=None,
        scores={},
        contrastive=None,
        lexical=None,
        test_sets=test_sets,
        awareness={},
    )


def create_results(base="base", ours="ours", test_set="flickr"):
    """`ours` wins on flickr and on the contrastive set, and loses on mscoco."""
    base_scores = {
        test_set: {"bleu": create_metric(30, 31, 32), "ter": create_metric(50.0)},
        "mscoco": {"bleu": create_metric(25.0)},
        "commute": {"contrastive_accuracy": create_metric(50.0)},
    }
    our_scores = {
        test_set: {
            "bleu": create_metric(33, 34, 35, baseline=create_difference(3, 1, 0.0001)),
            "ter": create_metric(45.0, baseline=create_difference(-5, 2, 0.001)),
        },
        "mscoco": {"bleu": create_metric(23.0, baseline=create_difference(-2, 1.5, 0.01))},
        "commute": {
            "contrastive_accuracy": create_metric(
                60.0,
                baseline=create_difference(10, 12, 0.05),
                wrong_image_score=49.0,
                wrong_images=create_difference(11, 4, 0.002),
            ),
            "generation_accuracy": create_metric(75.0),
        },
    }
    test_sets = [
        records.TestSetEntry(
            name=name,
            kind=kind,
            rows=2,
            units=1,
            primary_metric=metric,
            signatures={x: SIGNATURES[x] + "|sentences:2" for x in our_scores[name]},
            rows_file=f"rows/{index}.json",
        )
        for index, (name, kind, metric) in enumerate(
            [
                (test_set, "parallel", "bleu"),
                ("mscoco", "parallel", "bleu"),
                ("commute", "contrastive", "contrastive_accuracy"),
            ]
        )
    ]
    systems = [create_system(base, base_scores), create_system(ours, our_scores, base)]
    return records.EvaluationResults(pair="en-de", systems=systems, test_sets=test_sets)


def write_results(directory, results):
    results.write(directory / records.EVALUATION_FILE)
    base, ours = (system.name for system in results.systems)
    outputs = [
        records.SystemRows(
            system=name,
            seed=seed,
            translations=translations,
            values={"contrastive_accuracy": contrastive, "generation_accuracy": generation},
        )
        for name, seed, translations, contrastive, generation in [
            (base, None, ["ein Kran", "ein Kran"], [100, 0], [100, 0]),
            (ours, 1, ["ein Kran", "ein Vogel"], [100, 100], [100, 50]),
            (ours, 2, ["later seed", "later seed"], [0, 0], [0, 0]),
        ]
    ]
    for entry in results.test_sets:
        records.TestSetRows(
            name=entry.name,
            kind=entry.kind,
            sources=["a crane", "a crane"],
            references=[["ein Kran"], ["ein Kranich"]],
            images=["machine.png", "bird.png"],
            units=[0, 0],
            outputs=outputs,
        ).write(directory / entry.rows_file)
