"""The PMF paper's constrained PMF, with its settings for the sparse subset of Netflix.

Usage: python models/constrained.py RATINGS
"""

import sys

import bayesmf as bmf

model = bmf.ConstrainedPMF(
    rank=30,
    link="logistic",
    biases=False,
    count_power=0,
    history_power=1,
    lambda_user=0.002,
    lambda_item=0.002,
    lambda_similarity=0.002,
)

train, test = bmf.read_ratings(sys.argv[1]).split(test_size=0.2, seed=0)
# The paper trains by SGD, and reports the epoch that is best on validation ratings.
fit = model.fit(train, optimizer="sgd", validation=0.1)
print(fit, fit.score(test).to_string(), sep="\n")
