import pytest

from fedthorn.detectors.audit.evidence import Suspicion
from fedthorn.detectors.audit.space import Thresholds


@pytest.mark.parametrize(("history", "is_backdoor"), [(None, True), (3.0, True), (1.4, False)])
def test_a_strong_trigger_that_no_client_taught_is_only_a_doubt(history, is_backdoor):
    found = Suspicion(None, Thresholds(), forgetting=0, lead=7, shared=0, history=history)
    assert (found.strength >= 1) == is_backdoor
    assert found.is_close
