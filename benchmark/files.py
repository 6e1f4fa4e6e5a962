"""Reading and writing files, and the errors that a command prints for invalid input."""

import json
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from pydantic import ValidationError


class UserError(Exception):
    """An error that the user can correct. The command prints its message without a traceback."""


def check_range(flag: str, value: float | None, minimum: float, maximum: float) -> None:
    """Refuses a command-line value outside the closed range, or NaN. None stands for an absent flag."""
    if value is not None and not minimum <= value <= maximum:
        raise UserError(f"{flag} must be from {minimum:,} to {maximum:,}, not {value}.")


def describe_validation_error(error: ValidationError) -> str:
    """The first failure on one line, starting with its dotted key."""
    failure = error.errors()[0]
    key = ".".join(str(part)[:100] for part in failure["loc"] if part != "[key]")
    match failure["type"]:
        case "missing":
            return f"the key {key} is missing"
        case "extra_forbidden" | "unexpected_keyword_argument":
            return f"the key {key} is unknown"
        case "value_error" | "json_invalid":
            message = str(failure["ctx"]["error"])
        case _:
            message = f"{failure['msg'].removeprefix('Input ')}, not {reprlib.repr(failure['input'])}"
    return f"{key}: {message}" if key else message


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Turns an error in reading, parsing or validating `path` into a one-line UserError with the file and the key."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except KeyError as error:
        raise UserError(f"Cannot use {path}: the key {error} is missing.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = describe_validation_error(error) if isinstance(error, ValidationError) else str(error)
        raise UserError(f"Cannot use {path}: {cause.rstrip('.')}.") from error


def read_json(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path):
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        return content


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically, so that a crash leaves either the old content or the new."""
    temporary_path = path.with_name(f"{path.name}.tmp")
    temporary_path.write_text(text, encoding="utf-8", newline="")
    os.replace(temporary_path, path)
