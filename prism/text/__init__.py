"""Text to tokens and back: tokenizers, streaming, stop strings and chat templates."""

from prism.text.chat import ChatTemplate
from prism.text.stream import StopMatcher, StreamDecoder
from prism.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "StopMatcher", "StreamDecoder", "Tokenizer"]
