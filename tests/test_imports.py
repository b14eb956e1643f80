"""No file imports itself through others, even inside a function or for its types alone."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_cycle_between_files():
    graph = grimp.build_graph("bayesmf", cache_dir=None)
    imports = {x: graph.find_modules_directly_imported_by(x) - {x} for x in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100
