"""The commands of a shell script, as far as they can be known without running it.

A value that only a run would give, such as a command's output or what one branch of an `if` sets, keeps a `$`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import regex

_UNKNOWN = "$_"
_LONGEST_VALUE = 100_000  # A variable that doubles itself would fill the memory.
_KEPT_SPACE = "\0"  # This stands for quoted white space while words are split.

_GRAMMAR = r"""(?(DEFINE)
    (?<parens>\((?:[^()'"\\\#]|\\.|'[^']*'|(?&quoted)|(?<=\s)\#[^\n]*|\#|(?&parens))*+\))
    (?<braces>\{(?:[^{}]|(?&braces))*+\})
    (?<expansion>\$(?:(?&parens)|(?&braces)|[A-Za-z_]\w*|[\d@*\#?!$])|`[^`]*`)
    (?<quoted>"(?:[^"\\$`]|\\.|(?&expansion)|[$`])*+")
)"""


def pattern(text: str) -> regex.Pattern[str]:
    """A verbose pattern that may use the shell's `(?&expansion)`, `(?&quoted)` and `(?&parens)`."""
    return regex.compile(f"(?:{text}){_GRAMMAR}", regex.VERBOSE | regex.DOTALL)


_TOKEN = pattern(
    r"""\\\r?\n | \#[^\n]* | <<-?\s*['"]?(?<marker>\w+)['"]?[^\n]*\n.*?(?<=\n)\t*\g<marker>\b
    | (?<redirect>[&\d]?>>?&?|<+) | (?<end>\|\||&&|[;|&\n()])
    | (?<word>(?:[^\s'"\\;&|<>()$`]|\\[^\r\n]|'[^']*'|(?&quoted)|(?&expansion)|\$|(?<==)(?&parens))++)"""
)
_PIECE = pattern(r"'[^']*' | (?&quoted) | \\\r?. | (?&expansion)")
_QUOTED_PIECE = pattern(r"""\\\r?[\n"$`\\] | (?&expansion)""")
QUOTED = regex.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*")""", regex.DOTALL)
_PARAMETER = regex.compile(r"\$\{?(\w+|[@*])(?:\[[@*]\])?(?::?[-=](.*))?", regex.DOTALL)
_ASSIGNMENT = regex.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", regex.DOTALL)
_DEPTH = dict.fromkeys(("if", "case", "for", "while", "until"), 1) | dict.fromkeys(("fi", "esac", "done"), -1)
_KEYWORDS = ("if", "then", "elif", "else", "do", "{", "!")
_DECLARATIONS = ("export", "local", "declare", "readonly")
Variables = Mapping[str, str]


@dataclass(frozen=True)
class ShellCommand:
    words: tuple[str, ...]
    variables: Variables
    last_word: slice  # in the script's text
    output: slice | None  # the file that standard output is sent to
    end: str  # the operator after it, such as `|` or `&`


def is_known(word: str) -> bool:
    return "$" not in word


def commands(text: str, args: Sequence[str] | None = None, env: Variables | None = None) -> Iterator[ShellCommand]:
    """The script's commands, with its variables expanded. `args` are its own arguments, if they are known."""
    positions = [_UNKNOWN] * 9 if args is None else args
    variables = {**(env or {}), **{str(place): word for place, word in enumerate(positions, 1)}}
    variables["@"] = variables["*"] = " ".join(positions)
    depth, end = 0, ""
    for tokens, output, operator in simple_commands(text):
        is_chained, end = end in ("&&", "||"), operator
        written = [token[0] for token in tokens]
        while written and written[0] in (*_DEPTH, *_KEYWORDS):
            depth += _DEPTH.get(written.pop(0), 0)
        if written[:1] == ["shift"]:
            variables |= dict.fromkeys("123456789", _UNKNOWN)
        if written and written[0] in _DECLARATIONS:
            written = [word for word in written if _ASSIGNMENT.fullmatch(word)]
        assigned: dict[str, str] = {}
        while written and (assignment := _ASSIGNMENT.fullmatch(written[0])):
            assigned[assignment[1]] = _assigned(assignment, variables)
            del written[0]
        if words := tuple(part for word in written for part in expand(word, variables)):
            yield ShellCommand(words, variables | assigned, slice(*tokens[-1].span()), output, end)
            continue
        for name, value in assigned.items():
            depends_on_branch = (depth > 0 or is_chained) and variables.get(name, "") not in ("", value)
            variables[name] = _UNKNOWN if depends_on_branch else value


def simple_commands(text: str) -> Iterator[tuple[list[regex.Match[str]], slice | None, str]]:
    """Each command's words as they are written, the file that its output goes to, and the operator after it."""
    words: list[regex.Match[str]] = []
    redirect, output = None, None
    for token in _TOKEN.finditer(f"{text}\n", pos=int(text.startswith("\ufeff"))):
        if token["end"]:
            yield words, output, token["end"]
            words, redirect, output = [], None, None
        elif token["word"] and redirect:
            output = slice(*token.span()) if regex.fullmatch(r"[1&]?>+", redirect) else output
            redirect = None
        elif token["word"]:
            words.append(token)
        elif token["redirect"]:
            redirect = token["redirect"]


def _assigned(assignment: regex.Match[str], variables: Variables) -> str:
    name, appends, written = assignment.groups()
    before = variables.get(name, "") if appends else ""
    if written.startswith("("):
        items = (token[0] for token in _TOKEN.finditer(written[1:-1]) if token["word"])
        return " ".join([before, *(_substitute(item, variables) for item in items)]).strip()
    return before + _substitute(written, variables).replace(_KEPT_SPACE, " ")


def expand(word: str, variables: Variables) -> list[str]:
    """The arguments that one written word becomes."""
    return [part.replace(_KEPT_SPACE, " ") for part in _substitute(word, variables).split()]


def _substitute(word: str, variables: Variables) -> str:
    def replace(piece: regex.Match[str]) -> str:
        text = piece[0]
        if text[0] == "\\":
            return text[1:].strip("\r\n").replace(" ", _KEPT_SPACE)
        if text[0] not in "'\"":
            return _value(text, variables)
        inner = text[1:-1] if text[0] == "'" else _QUOTED_PIECE.sub(replace, text[1:-1])
        is_list = regex.fullmatch(r'"\$(@|\{@\}|\{\w+\[@\]\})"', text)
        return inner if is_list else regex.sub(r"\s", _KEPT_SPACE, inner)

    result = _PIECE.sub(replace, word)
    return result if len(result) <= _LONGEST_VALUE else _UNKNOWN


def _value(expansion: str, variables: Variables) -> str:
    if expansion.startswith("$(("):  # Launch scripts need only a product, for the number of ranks.
        factors = [factor.strip(" ${}") for factor in expansion[3:-2].split("*")]
        factors = [variables.get(factor, factor) for factor in factors]
        are_numbers = all(regex.fullmatch(r"[0-9]{1,18}", factor) for factor in factors)
        return str(math.prod(map(int, factors))) if are_numbers else _UNKNOWN
    if rest := regex.fullmatch(r"\$\{@:([1-9])\}", expansion):
        return " ".join(variables["@"].split()[int(rest[1]) - 1 :]) if is_known(variables["@"]) else _UNKNOWN
    parameter = _PARAMETER.fullmatch(expansion.removesuffix("}"))
    if parameter is None:
        return _UNKNOWN
    name, default = parameter.groups()
    if default is not None and not variables.get(name):
        return _substitute(default, variables)
    return variables.get(name, f"${name}")


def uncommented(text: str) -> str:
    """The text with spaces for its comments, so that positions in it still hold."""
    return regex.sub(r"(?<![^\s\ufeff])#.*", lambda comment: " " * len(comment[0]), text)
