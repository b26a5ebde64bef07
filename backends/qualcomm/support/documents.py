"""The JSON documents that users store. pydantic reads and writes them, by the types of their fields."""

import functools
import json
import math
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, PlainSerializer, TypeAdapter, ValidationError

VERSION = 1
Real = Annotated[float, PlainSerializer(lambda value: value if math.isfinite(value) else str(value))]  # JSON has no inf
adapter: Any = functools.cache(TypeAdapter)


class Document:
    """A base for dataclasses that are stored as JSON. A property that is a `computed_field` is written too."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain data, with the format's version."""
        return {"version": VERSION, **adapter(type(self)).dump_python(self, mode="json")}

    def to_json(self) -> str:
        """Returns `to_dict` as JSON text."""
        return json.dumps(self.to_dict(), indent=1)


def first_problem(error: ValidationError) -> str:
    """Returns one line, such as "shared_buffer: Input should be a valid boolean, not 'false'"."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    return f"{place}: {problem['msg']}, not {problem['input']!r:.80}"
