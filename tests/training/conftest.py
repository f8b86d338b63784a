import pytest

from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import Pair
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.text.subwords import SubwordSettings
from mmtlab.training.data import PreparedData, SplitFiles
from mmtlab.training.run import Run, RunSpec
from mmtlab.training.settings import TrainingSettings


@pytest.fixture
def make_run(corpus, tmp_path):
    """Returns a function that enqueues a small run in the output directory `tmp_path / name`."""
    splits = read_multi30k(corpus, Pair("en", "de")).splits

    def create_run(name="out", precision="float32", dropout=0.1, variant="text", **training):
        data = PreparedData(tmp_path / name / "data")
        subwords_name = data.add_subwords(splits["train"], SubwordSettings(200))
        vocabulary_size = len(data.load_tokenizer(subwords_name))
        model_settings = ModelSettings(24, 32, recurrent_dropout=dropout, dropout=dropout)
        spec = RunSpec(
            ModelSpec(variant, model_settings, vocabulary_size, vocabulary_size),
            TrainingSettings(**{"epochs": 5, "batch_size": 8, "learning_rate": 0.02} | training),
            subwords_name,
            *(SplitFiles(data.add_text(splits[split]), None) for split in ("train", "val")),
            precision=precision,
            workers=1,
            code="",
        )
        run = Run(tmp_path / name / "runs", data.directory, spec)
        run.enqueue()
        return run

    return create_run
