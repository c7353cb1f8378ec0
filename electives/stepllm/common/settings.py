"""Reading the settings in a model's JSON file. One that makes no sense is refused by name."""

import reprlib
from typing import Any

from .checks import check_choice, check_int, check_number


class Settings:
    """The default stands in for a key that is absent. Without a default, the key must be there."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def count(self, key: str, default: int | None = None) -> int:
        value = whole(self._get(key, default))
        check_int(key, value, 1)
        return int(value)

    def optional_count(self, key: str, default: int) -> int:
        """For the sizes that follow from others, where null also asks for the default."""
        return default if self.values.get(key) is None else self.count(key)

    def number(self, key: str, default: float | None = None, low: float = 1e-30) -> float:
        value = self._get(key, default)
        check_number(key, value, low, 1e30)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        check_choice(key, value, True, False, None)
        return bool(value)

    def token_ids(self, key: str) -> set[int]:
        """None, one or a list."""
        value = self.values.get(key)
        listed = [] if value is None else value if isinstance(value, list) else [value]
        for token_id in listed:
            check_int(key, whole(token_id), -1)  # some files write -1 for none
        return set(map(int, listed)) - {-1}

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key) or {}
        if not isinstance(value, dict):
            raise ValueError(f"{key} must be an object, got {reprlib.repr(value)}")
        return value

    def _get(self, key: str, default: object) -> Any:
        if default is None and key not in self.values:
            raise ValueError(f"{key} is missing")
        return self.values.get(key, default)


def whole(value: Any) -> Any:
    """JSON has one kind of number, and some programs write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
