"""Translate llama.cpp's GBNF to Lark, so that both match the same texts.

Lark cuts text into lexemes, each as long as it can be, and GBNF does not. llguidance's converter
ignores this, so only its parser is used. Here the whole grammar is one lexeme if it has no
recursion. Otherwise each character is one, which is slower.
"""

import graphlib
import re
from collections.abc import Iterator

from llguidance import gbnf_to_lark as gbnf

from prism.errors import RequestError

_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


def to_lark(text: str) -> str:
    try:
        # The parser mangles \u and \U, and lacks \-.
        text = re.sub(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", _simplified, text)
        rules = gbnf.GrammarParser().parse(text)
        uses = {name: set(_references(rule)) for name, rule in rules.items()}
        if missing := {"root"}.union(*uses.values()) - rules.keys():
            raise ValueError(f"the rule {min(missing)!r} is not defined")
        stem = "rule" if _is_recursive(uses) else "RULE"
        names = {name: f"{stem}{index}" for index, name in enumerate(rules)}
        lines = [f"{names[name]}: {_lark(x.alternatives, names)}" for name, x in rules.items()]
    except IndexError:
        raise RequestError("the grammar is not valid GBNF: it ends in a backslash") from None
    except (gbnf.GbnfToLarkError, ValueError, OverflowError, RecursionError) as error:
        raise RequestError(f"the grammar is not valid GBNF: {error}") from None
    return "\n".join([f"start: {names['root']}", *lines])


def _simplified(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2]):
        return escape[0].replace(r"\-", r"\x2d")
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _references(node: gbnf.ASTNode) -> Iterator[str]:
    if isinstance(node, gbnf.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _is_recursive(uses: dict[str, set[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False


def _lark(node: gbnf.ASTNode, names: dict[str, str]) -> str:
    parts = [_lark(child, names) for child in node.children()]
    match node:
        case gbnf.RuleRefNode(name):
            return names[name]
        case gbnf.RegexNode("."):
            return "/(?s:.)/"
        case gbnf.RegexNode(members):
            return f"/[{_members(members[1:-1])}]/"
        case gbnf.RepetitionNode(_, least, most):
            return f"({parts[0]}{{{least},{'' if most is None else most}}})"
        case gbnf.AlternativeNode():
            return f"({' | '.join(parts)})" if len(parts) > 1 else parts[0]
        case gbnf.LiteralNode(value):
            parts = [f"/{_code(character)}/" for character in _CHARACTER.findall(value)]
    return f"({' '.join(parts)})" if len(parts) > 1 else "".join(parts) or '""'


def _members(text: str) -> str:
    """The inside of a character class. Rust's regexes give a meaning to more characters."""
    negation = "^" if text.startswith("^") else ""
    one = _CHARACTER.pattern
    ranges = re.findall(f"({one})(?:-({one}))?", text.removeprefix(negation), re.DOTALL)
    return negation + "".join(f"{_code(low)}-{_code(high or low)}" for low, high in ranges)


def _code(character: str) -> str:
    """A character of GBNF, which may be an escape, as a regex."""
    is_hex = character.startswith(r"\x")
    code = int(character[2:], 16) if is_hex else ord(_ESCAPES.get(character, character[-1]))
    return f"\\x{{{code:x}}}"
