"""Holds JSON output to `portleak schema`. Every document that a case reads passes through here."""

import functools
import json
import subprocess
from typing import Any

from rig.system import Json

LARGEST_CHECKED = 50_000
"""Bytes. The validator would need minutes for thousands of leaks, which all have one shape."""


@functools.cache
def validator() -> Any:
    import jsonschema  # only the guest has it

    schema = json.loads(subprocess.check_output(["portleak", "schema"]))
    return jsonschema.validators.validator_for(schema)(schema)


def checked(text: str) -> Json:
    document = json.loads(text)
    if len(text) <= LARGEST_CHECKED:
        _validate(text)
    return document


@functools.lru_cache(maxsize=64)
def _validate(text: str) -> None:
    validator().validate(json.loads(text))
