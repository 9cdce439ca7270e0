"""Read the fields of flatbuffer tables through the code that `flatc` generates, for tflite, circle and `.ort` files.

A `field` is the name of a generated accessor, such as "Inputs".
"""

from typing import Any


def read_numeric_vector(table: Any, field: str) -> list[Any]:
    """Return the numeric vector `field` of `table` as a list, which is empty if the field is absent."""
    values = getattr(table, f"{field}AsNumpy")()
    if isinstance(values, int):  # the generated code returns 0 for an absent vector
        return []
    return list(values.tolist())


def read_vector(table: Any, field: str) -> list[Any]:
    """Return the vector `field` of `table` as a list. Its items may be tables or strings, too."""
    get_item = getattr(table, field)
    length = getattr(table, f"{field}Length")()
    return [get_item(index) for index in range(length)]


def decode_text(value: bytes | None) -> str:
    """Return a string field as text, which is empty if the field is absent."""
    return (value or b"").decode(errors="replace")


def get_enum_names(enum_class: type) -> dict[int, str]:
    """Return the member names of a generated enum class by value."""
    return {value: name for name, value in vars(enum_class).items() if not name.startswith("_")}
