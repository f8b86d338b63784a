"""An untrained bundle that reads images, for tests that need no sweep."""

import torch

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.manifest import BundleMember, Manifest, write_bundle
from mmtlab.decoding.translate import DecodingSettings
from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.models.weights import save_weights
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.vision.feature_spec import Features, FeatureSettings, resolve_feature_spec


def write_image_bundle(directory):
    """Write the bundle below `directory`, with random weights, and return its path."""
    subwords = SentencePieceTokenizer.from_corpus(
        ["a small circle ."], ["ein kreis ."], SubwordSettings(30)
    )
    (directory / "subwords").write_bytes(subwords.model)
    settings = ModelSettings(embedding=8, hidden=8, image_hidden=8)
    blueprint = ModelSpec("img_d", settings, len(subwords), len(subwords), (512,))
    torch.manual_seed(0)
    model = build_translator(blueprint, subwords.special_tokens)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    save_weights(model, directory / "weights")
    backbone = FeatureSettings(pooled="resnet18:pooled", weights="random")
    member = BundleMember(blueprint, resolve_feature_spec(backbone, Features.POOLED, "float32"), "")
    manifest = Manifest(Pair("en", "de"), DecodingSettings(), (member,))
    write_bundle(directory / "bundle", manifest, directory / "subwords", [directory / "weights"])
    return directory / "bundle"
