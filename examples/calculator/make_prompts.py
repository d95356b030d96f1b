"""Write the example's prompts: `python examples/calculator/make_prompts.py FOLDER`.

Each is a word problem after one worked example. The held-out problems have wordings that training never sees.
"""

import json
import random
import sys
from pathlib import Path

SHOWN = [
    {"role": "system", "content": "Use the calculator."},
    {"role": "user", "content": "What is 15 plus 27?"},
    {"role": "assistant", "content": "calc(15 + 27)"},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": "It is 42."},
]
TRAIN = [
    ("+", "Tom has {a} coins and finds {b} more. How many has he now?"),
    ("+", "A farm has {a} hens and {b} ducks. How many birds is that?"),
    ("+", "What is the sum of {a} and {b}?"),
    ("-", "Ann had {a} cards and lost {b}. How many are left?"),
    ("-", "A shop has {a} eggs and sells {b}. How many remain?"),
    ("-", "What is the difference of {a} and {b}?"),
    ("*", "There are {a} boxes with {b} pens each. How many pens is that?"),
    ("*", "A hall has {a} rows of {b} seats each. How many seats has it?"),
    ("*", "What is the product of {a} and {b}?"),
]
VALID = [
    ("+", "Eve has {a} stamps and gets {b} more. How many does she own?"),
    ("-", "A baker made {a} rolls and sold {b}. How many are left?"),
    ("*", "We buy {a} bags with {b} nuts each. How many nuts do we get?"),
]


def problem(generator: random.Random, sign: str, wording: str) -> dict:
    a, b = generator.randint(100, 999), generator.randint(12, 99)
    question = {"role": "user", "content": wording.format(a=a, b=b)}
    return {"prompt": [*SHOWN, question], "answer": {"+": a + b, "-": a - b, "*": a * b}[sign]}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    for name, wordings, count in (("train", TRAIN, 900), ("valid", VALID, 96)):
        records = [problem(generator, *wordings[number % len(wordings)]) for number in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
