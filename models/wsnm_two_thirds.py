"""WSNM-PALM with p = 2/3 as Pan and Hu ran it: rank 80 and 1,000 plain iterations, split 80/20."""

import argparse

import bayesmf as bmf

# The paper's lambda depends on a constant that we lack. This one is chosen on validation ratings.
MODEL = bmf.WSNM(p=2 / 3, rank=80, penalty=0.7, accelerate=False)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="a file of ratings")
    train, test = bmf.read_ratings(parser.parse_args().ratings).split(0.2, seed=0)
    fit = MODEL.fit(train, max_iter=1000, tol=None)
    print(fit, fit.score(test).to_string(), sep="\n")
