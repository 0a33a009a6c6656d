"""The four protocols' helpers, which share their names, for the tests that run on all of them."""

from tests.models.protocols import anthropic, chat, gemini, responses

PROTOCOLS = {module.RECORDINGS: module for module in (anthropic, chat, gemini, responses)}


def model_of(protocol, url, **options):
    return protocol.MODEL("small", base_url=url + protocol.BASE_PATH, **options)
