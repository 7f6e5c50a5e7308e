"""Real models, from their names on the hub to their answers."""

import pytest
from huggingface_hub import errors
from huggingface_hub.utils import httpx

import prism

OUT_OF_REACH = httpx.HTTPError, errors.OfflineModeIsEnabled, errors.XetDownloadError


def load_from_hub(name):
    try:
        return prism.load(name)
    except prism.ModelError as error:
        if isinstance(error.__cause__, OUT_OF_REACH) and "Cannot download" in str(error):
            pytest.skip(f"the hub is out of reach: {error}")
        raise


def test_a_model_from_the_hub_holds_a_conversation():
    with load_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        first = model.chat(messages, temperature=0, max_tokens=200)
        assert "Paris" in first.text
        assert first.finish_reason == "stop"

        messages += [first.message, {"role": "user", "content": "And the capital of Italy?"}]
        second = model.chat(messages, temperature=0, max_tokens=24)
        assert "Rome" in second.text
        assert second.usage.cached_tokens > first.usage.prompt_tokens
        assert model.chat(messages, temperature=0, max_tokens=24, cache=False).text == second.text


def test_an_encoder_from_the_hub_embeds_as_the_original_does():
    with load_from_hub("sentence-transformers/all-MiniLM-L6-v2") as model:
        cat, kitten, prices = model.embed(["A cat sleeps on the mat.", "Napping kitten", "Prices"])
    from_transformers = [0.1184, -0.0135, -0.0483, 0.0854, -0.0118, 0.0528, 0.0013, 0.0155]
    assert cat[:8] == pytest.approx(from_transformers, abs=0.004)
    assert cat @ kitten > cat @ prices + 0.3
