"""How a rating arises from its pair's score. A file in this folder is all that a new one needs."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
