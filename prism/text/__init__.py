"""Text to tokens and back: tokenizers, chat templates, grammars and the parts of a reply."""

from prism.text.chat import ChatTemplate
from prism.text.fragments import Fragment, Reader, ToolCall
from prism.text.grammar import Grammar, answer_grammar
from prism.text.readers import plain_reader
from prism.text.stream import StopMatcher, StreamDecoder
from prism.text.tokenizer import Tokenizer
from prism.text.turn import Turn

__all__ = [
    "ChatTemplate",
    "Fragment",
    "Grammar",
    "Reader",
    "StopMatcher",
    "StreamDecoder",
    "Tokenizer",
    "ToolCall",
    "Turn",
    "answer_grammar",
    "plain_reader",
]
