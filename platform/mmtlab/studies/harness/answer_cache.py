"""Stores a system's answers by the content of their requests, in a file per finished shard."""

import json
import logging
from collections.abc import Sequence

from mmtlab.storage import FORMAT, StoragePath, compute_digest
from mmtlab.storage.checksums import is_damaged, write_with_checksum
from mmtlab.studies.harness.requests import Answer, Request

_logger = logging.getLogger(__name__)


class AnswerCache:
    def __init__(self, directory: StoragePath) -> None:
        self._directory = directory
        self.answers: dict[Request, Answer] = {}
        files: list[StoragePath] = [*directory.glob("[0-9a-f]*.json")]
        for file in sorted(files, key=str):
            self._read_shard(file)

    def add_shard(self, requests: Sequence[Request], answers: Sequence[Answer]) -> None:
        keys = [(request.source, request.target, request.image_key) for request in requests]
        record = {"format": FORMAT, "requests": keys, "answers": answers}
        content = json.dumps(record, separators=(",", ":")).encode()
        write_with_checksum(self._directory / f"{compute_digest(keys)}.json", content)
        self.answers.update(zip(requests, answers, strict=True))

    def _read_shard(self, file: StoragePath) -> None:
        try:
            record = json.loads(file.read_bytes())
            if record["format"] == FORMAT and not is_damaged(file):
                requests = [Request(*key) for key in record["requests"]]
                self.answers |= dict(zip(requests, record["answers"], strict=True))
                return
        except ValueError, KeyError, TypeError:
            pass
        _logger.warning("%s is damaged, so its answers are not used.", file)
