import pytest

from tests.results.helpers import KINDS, random_fit


@pytest.fixture(params=KINDS)
def fit(request):
    return random_fit(request.param)
