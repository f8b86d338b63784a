import time
from unittest.mock import Mock

import pytest

from mmtlab.utils.retry import retry_call


@pytest.fixture
def delays(monkeypatch):
    """The durations slept, on a simulated clock."""
    durations = []
    monkeypatch.setattr(time, "sleep", durations.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(durations))
    return durations


def test_delay_doubles_up_to_its_maximum_until_the_call_succeeds(delays):
    function = Mock(side_effect=[*[ConnectionError] * 6, "result"])
    assert retry_call(function, ConnectionError, 60) == "result"
    assert delays == [0.2, 0.4, 0.8, 1.6, 2, 2]


@pytest.mark.parametrize(
    ("error_type", "timeout", "expected_calls"),
    [
        (ConnectionError, 0, 1),
        (ConnectionError, 1, 4),
        (KeyError, 60, 1),
        (KeyboardInterrupt, 60, 1),
    ],
)
def test_timeout_or_other_error_raises_the_original_exception(
    delays, error_type, timeout, expected_calls
):
    function = Mock(side_effect=error_type)
    with pytest.raises(error_type):
        retry_call(function, ConnectionError, timeout)
    assert function.call_count == expected_calls
