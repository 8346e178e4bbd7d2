"""One file for each operator. `ir/operator.py` says what each has to answer, and glu.py is a short example.

Importing this package imports every file in it, so that a graph's text can name any operator.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
