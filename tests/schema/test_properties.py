"""What holds for every schema, tried on seeded random ones."""

import copy
import json
import random
from contextlib import suppress

import pytest
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker

from flask_questpie_mcp import ToolError
from flask_questpie_mcp.schema import Input, Output
from flask_questpie_mcp.schema.nodes import portability_problems

from . import generate

SCHEMAS = 250
FORMATS = FormatChecker(["date", "uuid"])


@FORMATS.checks("date-time")
def has_offset(value):
    return not isinstance(value, str) or (len(value) >= 25 and value[-6] in "+-")


@pytest.fixture(scope="module")
def cases():
    """Each schema in both directions, with JSON that fits it as an input."""
    found = []

    for seed in range(SCHEMAS):
        rng = random.Random(seed)
        schema = generate.schema(rng)
        given, result = Input(schema, f"Seed {seed}"), Output(schema, f"Seed {seed}")

        for _ in range(4):
            with suppress(generate.Unsatisfied):
                found.append((given, result, generate.fitting(rng, given.exact_schema)))

    assert len(found) > 3 * SCHEMAS
    return found


def test_what_fits_loads(cases):
    """Whatever fits an input schema's types and bounds loads."""
    for given, _, value in cases:
        try:
            Draft202012Validator(given.json_schema).validate(value)
            given.load(value)
        except ToolError as e:
            pytest.fail(f"{given.where}: {value} fits {given.exact_schema}, but: {e}")


def test_every_dump_fits(cases):
    """The dump of anything that loads fits the output schema."""
    for given, result, value in cases:
        validator = Draft202012Validator(result.json_schema, format_checker=FORMATS)
        validator.validate(result.dump(given.load(value)))


def test_exports_are_portable(cases):
    """Every export is valid in both drafts, and in the portable profile."""
    for given, result, _ in cases[::8]:
        schemas = {"inputSchema": given.json_schema, "outputSchema": result.json_schema}
        assert portability_problems({"name": "a", **schemas}) == []

        for schema in schemas.values():
            Draft7Validator.check_schema(schema)
            Draft202012Validator.check_schema(schema)


def test_checks_agree_with_jsonschema(cases):
    """A result is refused exactly when jsonschema would refuse it."""
    rng = random.Random(0)
    verdicts = []

    for given, result, value in cases:
        exact = given.adapter.describe("dump")
        validator = Draft202012Validator(exact, format_checker=FORMATS)
        dumped = result.dump(given.load(value))

        for _ in range(3):
            changed = generate.damaged(rng, dumped)
            verdicts.append(validator.is_valid(changed))

            if verdicts[-1]:
                result.check(changed)
            else:
                with pytest.raises(ValueError, match="does not fit"):
                    result.check(changed)

    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9


def test_normalizing_is_safe_to_repeat(cases):
    """Normalizing returns JSON, leaves its input alone, and is idempotent."""
    rng = random.Random(0)

    for given, _, value in cases:
        sent = {key: generate.damaged(rng, each) for key, each in value.items()}
        sent = {k: rng.choice([each, json.dumps(each)]) for k, each in sent.items()}
        before = copy.deepcopy(sent)
        first = given.normalize(sent)
        assert sent == before
        assert json.loads(json.dumps(first)) == first
        again = given.normalize(first)
        assert again is first or (again == first and again.problems == first.problems)

        # Anything but this error would reach the caller as 'internal'.
        with suppress(ToolError):
            given.load(first)
