import numpy as np
import pytest
from PIL import Image

from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.utils.errors import InputError
from mmtlab.vision.alignment import Aligner, AlignmentSpec, CategorySettings
from mmtlab.vision.backbone import Backbone
from mmtlab.vision.categories import Annotations, select_detected_categories
from mmtlab.vision.feature_spec import Features, FeatureSettings, resolve_feature_spec


@pytest.mark.parametrize(
    "content",
    [
        "image\tcategory\n1.jpg\tdog\n1.jpg\tsports ball\n2.jpg\t\n",
        '\ufeffMy objects\r\n\r\nID,Categories,IMAGE\r\n7,"Sports  Ball, dog",1.JPG\r\n,,\r\n8,,2',
        "label; image\ndog|sports ball; 1\n; 2.png\n",
    ],
)
def test_category_table_dialects_give_the_same_categories(content, tmp_path):
    (tmp_path / "table").write_bytes(content.encode())
    annotations = Annotations(tmp_path / "table")
    assert (annotations.get_categories("1.jpg"), annotations.get_categories("2.jpg")) == (
        ["dog", "sports ball"],
        [],
    )
    assert "lacks 1 of 3 images. The first: 3.jpg" in annotations.describe_missing_images(
        ["1.jpg", "2.jpg", "3.jpg"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.jpg,dog\n", "needs a header row with the columns image and category"),
        ("image,category\n1.jpg,dog,ball\n", "line 2: the row does not fit"),
        ('image,category\n1.jpg,"dog\n2.jpg,cat\n', "not closed"),
        ("image,category,label\n1.jpg,dog,cat\n", "more than one category column"),
        ("image,category\n,dog\n", "line 2: no image"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "table").write_text(content)
    with pytest.raises(InputError, match=message):
        Annotations(tmp_path / "table")


def test_flickr30k_entities(tmp_path):
    (tmp_path / "Sentences").mkdir()
    (tmp_path / "Sentences" / "17.txt").write_text(
        "[/EN#1/people A girl] in [/EN#2/clothing/bodyparts gloves] at [/EN#0/notvisual noon] .\n"
        "[/EN#1/people She] pats [/EN#3/animals a pony] .\n"
    )
    assert Annotations(tmp_path).get_categories("17.jpg") == [
        "animals",
        "bodyparts",
        "clothing",
        "people",
    ]


def test_only_confident_detections_count():
    names = {"0": "N/A", "1": "Person", "2": "car"}
    assert select_detected_categories([0.9, 0.7, 0.69], names, 0.7) == ["person"]


def test_categories_align_to_noun_heads(parser):
    aligner = Aligner(AlignmentSpec.from_settings(CategorySettings()))
    sentences = ["a girl holds a small puppy .", "a puppy holds a small girl .", "it rains ."]
    alignments = aligner.align_categories(sentences, [["dog", "kite", "woman"]] * 3)
    assert alignments == [{1: "woman", 5: "dog"}, {1: "dog", 5: "woman"}, {}]
    tokenizer = SentencePieceTokenizer.from_corpus(sentences, sentences, SubwordSettings(26))
    slots, [tokens] = (
        aligner.build_slots(sentences, alignments, tokenizer),
        tokenizer.encode(sentences[:1]),
    )
    spans = [tokens[int(start) : int(stop)] for start, stop in slots[0, :2, :2]]
    assert sorted(tokenizer.decode(spans)) == ["girl", "puppy"]
    assert max(map(len, spans)) > 1
    assert np.linalg.norm(slots[0, :3, 2:], axis=1) == pytest.approx([1, 1, 0], abs=0.01)
    assert not slots[2].any()


def test_a_transformers_model_gives_its_image_towers_pooled_output(parser, corpus, tmp_path):
    import torch
    import transformers

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.SiglipConfig(text_config=sizes, vision_config=sizes | {"patch_size": 56})
    (model := transformers.SiglipModel(config).eval()).save_pretrained(tmp_path)
    (processor := transformers.SiglipImageProcessor()).save_pretrained(tmp_path)
    images = sorted((corpus / "images").iterdir())[:3]
    with torch.no_grad():
        pixels = processor(images=list(map(Image.open, images)), return_tensors="pt")
        expected = model.get_image_features(**pixels).pooler_output.numpy()
    spec = resolve_feature_spec(FeatureSettings(str(tmp_path)), Features.POOLED, "float32")
    assert Backbone(spec).embed_images(images) == pytest.approx(expected, abs=0.01)
