"""Holds the golden JSON to the schema of the first release, which programs were written against."""

import json
from pathlib import Path

import jsonschema

TESTS = Path(__file__).parent
definitions = json.loads((TESTS / "rig/schema-1.json").read_text())
outputs = {output["$ref"] for output in definitions.pop("anyOf")}
checked: set[str] = set()

for golden in (TESTS.parent / "agent/tests/golden").glob("*.jsonl"):
    for command, name, document in map(json.loads, golden.read_text().splitlines()):
        reference = f"#/$defs/{name}"
        validator = jsonschema.Draft202012Validator({**definitions, "$ref": reference})
        errors = [f"{error.json_path}: {error.message}" for error in validator.iter_errors(document)]
        assert not errors, f"{golden.name}, {command}: {errors}"
        checked.add(reference)

assert checked == outputs, f"no golden file has {outputs - checked}"
