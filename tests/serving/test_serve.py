import base64
import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from helpers import read_results, start_service

TOKEN = "a-token-for-the-tests"
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def address(finished_sweep):
    with start_service(
        "serve", finished_sweep[0] / "models/ensemble", env={"MMTLAB_TOKEN": TOKEN}
    ) as url:
        yield url


@pytest.fixture
def examples(mmtlab, finished_sweep, corpus):
    """Triples of a source, its image's bytes, and the output of `mmtlab translate`."""
    sources, names = corpus / "raw/test.en", corpus / "image_splits/test.txt"
    images = ["--image-list", names, "--images", corpus / "images"]
    expected = mmtlab(
        "translate", finished_sweep[0] / "models/ensemble", "--input", sources, *images
    )
    image_contents = [(corpus / "images" / name).read_bytes() for name in names.read_text().split()]
    return list(
        zip(sources.read_text().splitlines(), image_contents, expected.splitlines(), strict=True)
    )


def post_translation(address, **request):
    return requests.post(f"{address}/translate", **{"headers": AUTHORISED} | request, timeout=60)


@pytest.mark.parametrize("seconds", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_twenty_concurrent_clients_match_the_translate_command(address, examples, seconds):
    deadline = time.monotonic() + seconds

    def run_client(index):
        while time.monotonic() < deadline:
            source, image, expected = examples[(index := index + 7) % len(examples)]
            if index % 2:
                response = post_translation(
                    address, data={"source": source}, files={"image": image}
                )
            else:
                encoded = base64.encodebytes(image).decode()
                response = post_translation(address, json={"source": source, "image": encoded})
            assert response.json() == {"translation": expected, "model": "ensemble"}

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(run_client, range(20)))
    counts = requests.get(f"{address}/model", headers=AUTHORISED).json()
    print(counts)
    assert counts["sentences"] > 2 * counts["batches"]


def test_a_corrupt_image_fails_only_its_own_request(address, examples):
    def send_request(index):
        source, image, _ = examples[index]
        image = image[: len(image) // 2] if index == 11 else image
        return post_translation(address, data={"source": source}, files={"image": image})

    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(send_request, range(20)))
    assert responses.pop(11).status_code == 400
    del examples[11]
    assert [response.json()["translation"] for response in responses] == [
        example[2] for example in examples
    ]


def test_invalid_requests_are_rejected_with_their_cause(address, corpus):
    path = str(corpus / "images" / "test-0000.jpg")
    Image.new("1", (10_000, 9000)).save(oversized_image := io.BytesIO(), "PNG")
    json_headers = AUTHORISED | {"Content-Type": "application/json"}
    for request, status, cause in [
        ({"data": {"source": "a", "image": path}}, 400, "not a path"),
        ({"json": {"source": "a", "image": path}}, 400, "cannot be a path"),
        ({"json": {"source": "a"}}, 400, "needs an image"),
        ({"json": {"source": ["a"]}}, 400, "as `source`"),
        ({"json": {"source": "\ud800"}}, 400, "SENTENCE"),
        ({"json": []}, 400, "SENTENCE"),
        ({"data": "[" * 100_000, "headers": json_headers}, 400, "SENTENCE"),
        ({"data": {"source": "a"}, "files": {"image": b"text"}}, 400, "not an image"),
        (
            {"data": {"source": "a"}, "files": {"image": oversized_image.getvalue()}},
            400,
            "past the limit",
        ),
        ({"json": {"source": "a" * 1001}}, 413, "1,000 characters"),
        ({"data": {"source": "a"}, "files": {"image": bytes(21 << 20)}}, 413, "20 MB"),
        ({"data": iter([bytes(1 << 20)] * 21), "headers": json_headers}, 413, "20 MB"),
        ({"json": {"source": "a"}, "headers": {}}, 401, "token"),
        ({"json": {"source": "a"}, "headers": {"Authorization": "Bearer é"}}, 401, "token"),
    ]:
        response = post_translation(address, **request)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), (
            response.text
        )
    assert "<form>" in requests.get(address).text


@pytest.mark.parametrize("command", ["serve x", "metrics"])
def test_a_non_loopback_host_requires_a_token(mmtlab, command):
    assert "MMTLAB_TOKEN" in mmtlab(command, "--host 0.0.0.0", status=2)


def test_metrics_agree_with_the_results(finished_sweep):
    output_directory, _ = finished_sweep
    with start_service("metrics", output_directory) as url:
        text = requests.get(f"{url}/metrics").text
        assert requests.get(f"{url}/metrics", headers={"Host": "example.org"}).status_code == 403
    samples = [
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    ]

    def sum_samples(name, **labels):
        matching_samples = [sample for sample in samples if sample.name == f"mmtlab_{name}"]
        return sum(
            sample.value for sample in matching_samples if labels.items() <= sample.labels.items()
        )

    assert (
        sum_samples("sweep_finished", sweep=output_directory.name),
        sum_samples("sweep_active"),
    ) == (1, 0)
    assert sum_samples("runs", state="finished") == sum_samples("runs_planned") == 20
    assert sum_samples("epochs_total") == 20 * 6
    trials = read_results(output_directory)["search"]["img_d"]
    assert sum_samples("best_bleu", variant="img_d") >= max(
        trial["best_val_greedy_bleu"] for trial in trials
    )
