"""What the package imports, even inside a function or for its types alone."""

import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions, requires

import grimp


def test_there_is_no_cycle_between_files():
    graph = grimp.build_graph("bayesmf", cache_dir=None)
    imports = {x: graph.find_modules_directly_imported_by(x) - {x} for x in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_every_library_that_is_imported_is_declared():
    graph = grimp.build_graph("bayesmf", include_external_packages=True, cache_dir=None)
    imported = {x.partition(".")[0] for x in graph.modules} - sys.stdlib_module_names
    declared = {re.match(r"[\w-]+", x)[0].replace("-", "_") for x in requires("bayesmf")}
    makers = packages_distributions()
    undeclared = {
        x
        for x in imported - {"bayesmf"}
        if declared.isdisjoint(y.replace("-", "_") for y in makers[x])
    }
    assert undeclared == {"distributed"}  # which comes with Dask's extra of that name
