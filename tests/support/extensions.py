"""The examples of the manual's page on extensions, as files."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/extending.md"


def write_examples(folder):
    """Return each example's path by the stem of the name in its first line."""
    examples = re.findall(r"^```python\n# (\w+)\.py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    for name, code in examples:
        (folder / f"{name}.py").write_text(code)
    return {name: str(folder / f"{name}.py") for name, _ in examples}
