"""The examples of the manual's pages on extensions, as files."""

import re
from pathlib import Path

PAGES = [Path(__file__).parents[2] / "docs" / name for name in ("extending.md", "python-api.md")]


def write_examples(folder):
    """Return each example's path by the stem of the name in its first line."""
    text = "".join(page.read_text() for page in PAGES)
    examples = re.findall(r"^```python\n# (\w+)\.py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    for name, code in examples:
        (folder / f"{name}.py").write_text(code)
    return {name: str(folder / f"{name}.py") for name, _ in examples}
