from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.data.reading import read_inputs


def test_only_the_images_of_used_sentences_are_kept(small_corpus):
    inputs = read_inputs(build_settings({"data": small_corpus, "train_size": 5}))
    names = [x.image for split in inputs.corpus.splits.values() for x in split.sentences]
    assert len(names) == 5 + 6 + 6
    assert inputs.images.keys() == set(names)
