"""The PMF paper's PMF1: the stronger of its two fixed penalties.

Usage: python models/pmf1.py RATINGS
"""

import sys

import bayesmf as bmf

model = bmf.PMF(
    rank=10, link="logistic", biases=False, count_power=0, lambda_user=0.01, lambda_item=0.001
)

train, test = bmf.read_ratings(sys.argv[1]).split(test_size=0.2, seed=0)
# The paper trains by SGD, and reports the epoch that is best on validation ratings.
fit = model.fit(train, optimizer="sgd", validation=0.1)
print(fit, fit.score(test).to_string(), sep="\n")
