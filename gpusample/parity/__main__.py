"""`python -m gpusample.parity` pins the tokens of new cases. Tokens that are pinned never change."""

import json

from . import CASES, run_reference
from .compare import GOLDEN_FILE, golden_tokens, tokens_of

if __name__ == "__main__":
    pinned = golden_tokens()
    lines = [
        f'"{name}": ' + json.dumps(pinned.get(name) or tokens_of(run_reference(case)), separators=(",", ":"))
        for name, case in CASES.items()
    ]
    GOLDEN_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"pinned {len(CASES.keys() - pinned.keys())} new cases")
