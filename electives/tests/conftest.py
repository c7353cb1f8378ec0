"""Fixtures that several files share. Only those that serve import the web stack."""

import pytest

from ..stepllm import LLM


@pytest.fixture(scope="module")
def llm():
    with LLM() as llm:
        yield llm


@pytest.fixture(scope="module")
def url():
    from ..stepllm.server import background_server

    with LLM() as served, background_server(served) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    from .serving import sdk

    with sdk(url) as client:
        yield client
