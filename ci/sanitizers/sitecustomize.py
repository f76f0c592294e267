"""Makes every Python that has this folder on its path prefer the modules in $TESTS_SANITIZED."""

import importlib.util
import os
import sys


class SanitizedModules:
    @staticmethod
    def find_spec(name, *_):
        path = os.path.join(os.environ["TESTS_SANITIZED"], f"{name}.so")
        return importlib.util.spec_from_file_location(name, path) if os.path.exists(path) else None


sys.meta_path.insert(0, SanitizedModules)
