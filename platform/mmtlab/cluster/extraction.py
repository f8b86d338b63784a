"""Feature extraction in shards. Each worker loads the backbone once and writes its own shards."""

from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

from mmtlab.storage import StoragePath
from mmtlab.vision.feature_spec import FeatureSpec
from mmtlab.vision.images import ImageFile
from mmtlab.vision.store import FeatureStore

_IMAGES_PER_SHARD = 128  # the most that an interruption loses, per worker

_Shard = dict[str, StoragePath | bytes]  # by image digest


def split_into_shards(images: Sequence[ImageFile]) -> list[_Shard]:
    return [
        {image.digest: image.path for image in shard}
        for shard in batched(images, _IMAGES_PER_SHARD)
    ]


def create_extractor(store: FeatureStore, feature_spec: FeatureSpec) -> Callable[[_Shard], int]:
    """Return a function that adds a shard's features to `store` and returns its image count."""
    from mmtlab.vision.backbone import Backbone

    backbone = Backbone(feature_spec)

    def add_shard(shard: _Shard) -> int:
        store.write_shard(list(shard), backbone.embed_images(list(shard.values())))
        return len(shard)

    return add_shard


def read_local_files(shard: _Shard) -> _Shard:
    """Replace paths on the driver's disk by their bytes, which Ray sends to other hosts."""
    return {key: x.read_bytes() if isinstance(x, Path) else x for key, x in shard.items()}
