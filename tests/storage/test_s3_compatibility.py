"""S3 stores that differ from Amazon's, imitated by an HTTP server on loopback."""

import hashlib
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from helpers import wait_until
from mmtlab.storage import S3Path, copy_file, locks, s3, write_bytes
from mmtlab.utils.errors import AccessError

DIRECTORY = S3Path("s3://bucket/out")
LEASE_KEY = "/bucket/out/.lock"


def compute_etag(content):
    return hashlib.md5(content).hexdigest()


class S3Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.put_count += 1
        if self.server.errors:
            self.send_s3_error(*self.server.errors.pop(0))
        elif self.check_conditions():
            self.server.objects[self.path] = content, self.headers["x-amz-meta-holder"] or ""
            self.send_reply(200, {"ETag": f'"{compute_etag(content)}"'})

    def do_HEAD(self):
        if self.path not in self.server.objects:
            self.send_reply(404)
            return
        content, holder = self.server.objects[self.path]
        self.send_reply(200, {"ETag": f'"{compute_etag(content)}"', "x-amz-meta-holder": holder})

    def do_DELETE(self):
        if self.check_conditions():
            del self.server.objects[self.path]
            self.send_reply(204)

    def check_conditions(self):
        stored = self.server.objects.get(self.path)
        is_met = not (self.headers["If-None-Match"] and stored)
        if etag := self.headers["If-Match"]:
            is_met = stored and etag == self.server.etag_format.format(compute_etag(stored[0]))
        if not is_met:
            self.send_s3_error(412, "PreconditionFailed")
        return is_met

    def send_s3_error(self, status, code):
        self.send_reply(status, body=f"<Error><Code>{code}</Code></Error>".encode())

    def send_reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def store(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), S3Handler)
    server.objects, server.errors, server.put_count, server.etag_format = {}, [], 0, '"{}"'
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tests")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "tests")
    monkeypatch.setenv("MMTLAB_PATIENCE", "20")
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)
    s3._get_s3_client.cache_clear()
    yield server
    s3._get_s3_client.cache_clear()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("etag_format", ['"{}"', "{}"])
def test_lease_is_taken_over_and_renewed_with_either_etag_format(store, etag_format):
    store.etag_format = etag_format
    store.objects[LEASE_KEY] = b"a holder that was killed", "other"
    with locks.lock_directory(DIRECTORY):
        for _ in range(3):
            previous = store.objects[LEASE_KEY]
            wait_until(lambda previous=previous: store.objects[LEASE_KEY] != previous, timeout=10)


def test_lease_is_deleted_on_release_with_unquoted_etag(store, monkeypatch):
    store.etag_format = "{}"
    monkeypatch.setattr(locks, "LEASE_SECONDS", 60)  # no renewal is in flight at the release
    with locks.lock_directory(DIRECTORY):
        assert LEASE_KEY in store.objects
    assert store.objects == {}


def test_store_that_rejects_every_etag_is_refused_before_any_work(store):
    store.etag_format = "no match"
    with pytest.raises(AccessError, match="rejects If-Match"), locks.lock_directory(DIRECTORY):
        pytest.fail("the lease was acquired")


def test_rejected_renewal_stops_the_holder_with_the_cause(store, request):
    # A test run that was started in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def hold_lease():
        with locks.lock_directory(DIRECTORY):
            store.etag_format = "no match"
            for _ in range(100):
                time.sleep(0.1)

    with pytest.raises(AccessError, match="rejects If-Match"):
        hold_lease()


@pytest.mark.parametrize(
    "error", [(429, "TooManyRequests"), (503, "SlowDown"), (409, "ConditionalRequestConflict")]
)
def test_transient_error_is_retried(store, error):
    store.errors = [error, error]
    write_bytes(DIRECTORY / "file", b"content")
    assert (store.put_count, store.objects["/bucket/out/file"][0]) == (3, b"content")


@pytest.mark.parametrize(
    ("error", "message"),
    [((501, "NotImplemented"), "does not implement PutObject"), ((400, "ExpiredToken"), "Renew")],
)
def test_permanent_error_is_refused_without_retry(store, tmp_path, error, message):
    store.errors = [error, error]
    (tmp_path / "file").write_bytes(b"content")
    with pytest.raises(AccessError, match=message):
        write_bytes(DIRECTORY / "file", b"content")
    with pytest.raises(AccessError, match=message):
        copy_file(tmp_path / "file", DIRECTORY / "file")
    assert store.put_count == 2
