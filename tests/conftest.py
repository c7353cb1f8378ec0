import pytest

from .synthetic import Course


@pytest.fixture
def course(tmp_path):
    return Course(tmp_path)
