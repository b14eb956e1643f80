import pytest

from tests.fit.helpers import KINDS, random_fit


@pytest.fixture(params=KINDS)
def fit(request):
    return random_fit(request.param)
