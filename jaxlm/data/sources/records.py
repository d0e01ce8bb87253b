"""A record of a data set, and the text in its fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Record(NamedTuple):
  """A document, a row of a table, or a passage of a long text.

  Attributes:
    fields: Its values by name. Plain text has the one field 'text'.
    place: The file, and the line or row, for error messages.
    continues: Whether the next record is more of the same document.
    has_schema: Whether it is a row of a table, whose nested objects have a null
      for each key that only other rows have.
  """

  fields: dict[str, Any]
  place: str
  continues: bool = False
  has_schema: bool = False


def field(record: Record, name: str) -> Any:
  """The value of a field. 'a/b' is field b within a.

  A name that no field has may differ from one field's in letter case.
  """
  value: Any = record.fields
  for key in [name] if name in value else name.split('/'):
    keys = value if isinstance(value, dict) else {}
    same = (
      [key] if key in keys else [k for k in keys if k.lower() == key.lower()]
    )
    if len(same) != 1:
      known = ', '.join(sorted(filter(None, record.fields))) or 'none'
      raise ValueError(
        f'{record.place}, has no field {name!r}, only {known:.200}. Name the '
        "field to read, with --field or the inputs' `fields`. In CSV and TSV, "
        'the first row must name the columns.'
      )
    value = value[same[0]]
  return value


def text(record: Record, fields: Sequence[str], separator: str = '\n') -> str:
  """Joins some fields, each of which is a string or a list of strings."""
  texts = []
  for name in fields:
    value = field(record, name)
    for item in value if isinstance(value, list) else [value]:
      try:
        texts.append(item.decode() if isinstance(item, bytes) else item)
        str.encode(texts[-1])  # JSON can hold half of a surrogate pair.
      except (TypeError, UnicodeError):
        raise ValueError(
          f'{record.place}: the field {name!r} is not text: {item!r:.40}'
        ) from None
  return separator.join(texts)
