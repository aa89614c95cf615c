import pytest

from tests.attacks.support import sent


@pytest.fixture(scope="package")
def honest():
    return sent("none")


@pytest.fixture(scope="package")
def backdoored():
    return sent("cba")
