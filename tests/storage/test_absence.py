"""An inaccessible file is not absent. A symlink loop is inaccessible even to root."""

import pytest

from mmtlab.outputs.directory import lock_output_directory
from mmtlab.serving.metrics import _Collector


def test_inaccessible_directory_reports_storage_down(tmp_path):
    (symlink_loop := tmp_path / "broken").symlink_to(symlink_loop)
    families = {
        family.name: family for family in _Collector([symlink_loop, tmp_path / "new"]).collect()
    }
    assert [sample.value for sample in families["mmtlab_storage_up"].samples] == [0, 1]


def test_inaccessible_marker_file_is_not_replaced(tmp_path):
    (marker := tmp_path / "mmtlab.json").symlink_to(marker)
    with pytest.raises(OSError, match="symbolic links"), lock_output_directory(tmp_path, "sweep"):
        pass
    assert marker.is_symlink()
