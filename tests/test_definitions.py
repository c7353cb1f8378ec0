from course.definitions import HEADER, split_definitions

SOURCE = '''"""A module."""

import os

__all__ = ["Cache"]
SIZE: int = 16


class Cache(
    dict,
):
    # Read-only.
    @property
    def used(self):
        return 0

    @used.setter
    def used(self, value):
        pass

    limit = 3

    spare = 4


async def main():
    return "\u2028"
# The end.
'''


def test_each_definition_owns_its_lines_comments_and_decorators():
    found = {name: d.line_numbers for name, d in split_definitions(SOURCE).items()}
    assert found == {
        HEADER: [1, 2, 3, 4, 5, 28],
        "SIZE": [6],
        "Cache": [9, 10, 11, 21, 22, 23],
        "Cache.used": [12, 13, 14, 15, 16, 17, 18, 19],
        "main": [26, 27],
    }


def test_a_class_on_one_line_is_one_definition():
    (definition,) = split_definitions("class Empty: pass\n").values()
    assert (definition.name, definition.lines) == ("Empty", ("class Empty: pass\n",))
