import pytest

import bayesmf as bmf


@pytest.fixture(scope="package")
def split():
    return bmf.datasets.simulate(users=150, items=100, ratings=6000).split(0.2, seed=0)


@pytest.fixture(scope="package")
def train(split):
    return split[0]


@pytest.fixture(scope="package")
def fit(train):
    return bmf.WSNM(rank=10).fit(train)
