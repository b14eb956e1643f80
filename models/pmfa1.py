"""The PMF paper's PMFA1: spherical priors, adapted jointly with the factors.

Usage: python models/pmfa1.py RATINGS
"""

import sys

import bayesmf as bmf

model = bmf.AdaptivePMF(rank=10, link="logistic", biases=False, prior="spherical", adapt="joint")

train, test = bmf.read_ratings(sys.argv[1]).split(test_size=0.2, seed=0)
# The paper trains by SGD, and reports the epoch that is best on validation ratings.
fit = model.fit(train, optimizer="sgd", validation=0.1)
print(fit, fit.score(test).to_string(), sep="\n")
