"""Creates an empty MLflow database from a cached template.

MLflow creates its schema by running every migration, which takes about 2 s for each new store.
"""

from contextlib import suppress
from pathlib import Path

import mlflow
import sqlalchemy
from mlflow.store.db.utils import _initialize_tables

from mmtlab.storage import get_host_cache, write_atomically
from mmtlab.tracking.location import SQLITE_PREFIX
from mmtlab.tracking.sqlite_store import is_intact
from mmtlab.utils.errors import StorageError


def create_database(file: Path) -> None:
    """Create `file` with MLflow's schema, unless it exists. The caller must be its only writer."""
    if file.exists():
        return
    template = get_host_cache() / "mlflow" / f"{mlflow.__version__}.db"
    # Without a writable cache, MLflow creates the schema itself.
    with suppress(OSError, StorageError, sqlalchemy.exc.OperationalError):
        if not (template.is_file() and is_intact(template)):
            _write_template(template)
        with write_atomically(file) as temporary_path:
            template.copy(temporary_path)


def _write_template(template: Path) -> None:
    with write_atomically(template) as temporary_path:
        engine = sqlalchemy.create_engine(f"{SQLITE_PREFIX}{temporary_path}")
        try:
            _initialize_tables(engine)
        finally:
            engine.dispose()
