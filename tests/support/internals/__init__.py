"""Holds a case for each entry of the adapters' `_internals` modules, named as that entry is.

Each framework's cases run as a script, since a private call that has changed may crash its process.
"""

import json
import traceback


def run_cases(namespace, names):
    """Prints a line of JSON for each case, with its name and its traceback if it has failed."""
    for name in names:
        try:
            namespace[name]()
            failure = None
        except Exception:
            failure = traceback.format_exc()
        print("\nresult", json.dumps([name, failure]), flush=True)
