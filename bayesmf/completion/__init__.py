"""Matrix completion by shrinking singular values: WSNM, and what SVT and WNNM share with it."""
