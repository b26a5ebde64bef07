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
    """For a dataclass. A property that is a `computed_field` is written too."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **adapter(type(self)).dump_python(self, mode="json")}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)


def first_problem(error: ValidationError) -> str:
    """Such as "shared_buffer: Input should be a valid boolean, not 'false'"."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    return f"{place}: {problem['msg']}, not {problem['input']!r:.80}"
