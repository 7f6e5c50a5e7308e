"""A real model, from its name on the hub to its answer."""

import pytest
from huggingface_hub import errors
from huggingface_hub.utils import httpx

import prism

OUT_OF_REACH = httpx.HTTPError, errors.OfflineModeIsEnabled, errors.XetDownloadError


def test_a_model_from_the_hub_holds_a_conversation():
    try:
        model = prism.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    except prism.ModelError as error:
        if isinstance(error.__cause__, OUT_OF_REACH) and "Cannot download" in str(error):
            pytest.skip(f"the hub is out of reach: {error}")
        raise
    with model:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        first = model.chat(messages, temperature=0, max_tokens=200)
        assert "Paris" in first.text
        assert first.finish_reason == "stop"

        messages += [first.message, {"role": "user", "content": "And the capital of Italy?"}]
        second = model.chat(messages, temperature=0, max_tokens=24)
        assert "Rome" in second.text
        assert second.usage.cached_tokens > first.usage.prompt_tokens
        assert model.chat(messages, temperature=0, max_tokens=24, cache=False).text == second.text
