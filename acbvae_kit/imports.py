"""Import the user's modules, as named by --env and --model."""

import importlib
import os
import sys
from types import ModuleType

from acbvae_kit.errors import UserError


def import_user_module(module: str) -> ModuleType:
    """Import `module`, which may be in the current directory."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if not module or module.startswith("."):
        raise UserError(f"Cannot import {module!r}. Give the name of a file in this directory, without .py.")
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise UserError(f"Cannot import {module}: {error}.") from error
    if os.path.isfile(path := f"{module}.py") and not os.path.samefile(path, imported.__file__ or os.curdir):
        raise UserError(f"Python already has a module called {module}, which shadows your {path}. Rename your file.")
    return imported
