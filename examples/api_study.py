"""Runs a small sweep from Python, and analyses it: `python examples/api_study.py [STUDY.yaml]`."""

import sys

import mmtlab

settings = mmtlab.load_settings(
    sys.argv[1] if len(sys.argv) > 1 else None,  # with no `data`, the generated demo corpus
    overrides={"variants": ["text", "img_d"], "trials": 2, "seeds": 1},
    defaults={"out": "runs/example"},
)
mmtlab.run_study(settings)  # a second call trains nothing
directory = settings.output_directory

scores = mmtlab.load_results(directory).to_dataframe()
print(scores[scores.split == "val"][["system", "seed", "bleu"]].to_string(index=False))

search = mmtlab.load_optuna_study(directory, "img_d")
print(f"Best of {len(search.trials)} trials: {search.best_params}")

comparison = mmtlab.compare_systems([directory], metrics=["bleu"])
[bleu] = (system["metrics"]["bleu"] for system in comparison.systems if system["name"] == "img_d")
print(f"img_d against text: {bleu['difference']:+.1f} BLEU, p = {bleu['p_value']:.3f}")

files = mmtlab.ProbeFiles(data=settings.data, images=settings.images)
probe = mmtlab.run_probes(directory / "models/img_d-seed1", files=files, probes=["awareness"])
print(f"Awareness: {probe.findings['awareness']['log_probability']['awareness']:+.3f}")

source_language, target_language = settings.pair.split("-")
sources = probe.texts[f"original.{source_language}"]
references = probe.texts[f"references.{target_language}"]
hypotheses = mmtlab.Bundle.load(directory / "models/text-seed1").translate(sources)
score = mmtlab.score_translations(hypotheses, references, target_language)["bleu"]
print(f"BLEU of text: {score.score:.2f}")
