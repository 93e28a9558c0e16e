"""Rewrite a disposable copy of the source tree in place, so that it runs on Python 3.12 and 3.13.

    python lab/backport.py DIRECTORY

Hosted notebooks such as Colab do not have Python 3.14. The project uses two of its features, deferred
evaluation of annotations and `except A, B:` without parentheses, and this script undoes both.
It needs only the standard library, and itself runs on Python 3.12.
"""

import argparse
import ast
import re
import sys
from pathlib import Path

FUTURE_IMPORT = "from __future__ import annotations\n"
UNPARENTHESIZED_EXCEPT = re.compile(r"^( *except\*? )([\w.]+(?:, [\w.]+)+):", re.MULTILINE)


def backport_source(source: str, filename: str = "<source>") -> str:
    """Return `source` in Python 3.12 syntax. Raise SyntaxError if it uses any other newer syntax."""
    source = UNPARENTHESIZED_EXCEPT.sub(r"\1(\2):", source)
    module = ast.parse(source, filename, feature_version=(3, 12))
    lines = [line + "\n" for line in source.removesuffix("\n").split("\n")]
    if FUTURE_IMPORT not in lines:
        # A future import must be the first statement after the docstring.
        lines.insert((module.body[0].end_lineno or 0) if ast.get_docstring(module) else 0, FUTURE_IMPORT)
    return "".join(lines)


def backport_directory(directory: Path) -> None:
    """Rewrite the project's .py files under `directory`. A second call changes nothing."""
    if not (directory / "acbvae.py").is_file():
        raise ValueError(f"{directory} has no acbvae.py. Give the root directory of a copy of the project.")
    if (directory / ".git").exists():
        raise ValueError(f"{directory} is a Git checkout, which this script never rewrites. Give a copy without .git.")
    patterns = ["*.py", *(f"{package}/**/*.py" for package in ("acbvae_kit", "experiments", "lab", "tests"))]
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    # Convert every file before writing any, so that a syntax error leaves the copy unchanged.
    converted = {path: backport_source(path.read_text(encoding="utf-8"), str(path)) for path in paths}
    for path, source in converted.items():
        path.write_text(source, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the root of the copy to rewrite")
    try:
        backport_directory(parser.parse_args().directory)
    except (ValueError, SyntaxError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
