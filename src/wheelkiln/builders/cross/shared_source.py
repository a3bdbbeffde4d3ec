"""Whether the source that a kernel shares with the host reads and means the same on two platforms.

This finds what no parameter's type shows: a constant that both sides use, or a struct behind `void*`.
It is no C++ parser. Where it cannot tell, it takes a declaration to concern every kernel.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple

from wheelkiln.builders.cross.agreement import Disagreement
from wheelkiln.model.axes import Platform

_LITERAL = (
    r"""R"(?P<fence>\w*)\((?s:.*?)\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|(?<![0-9a-fA-F])'(?:\\.|[^'\\\n])+'"""
)
_ATTRIBUTE = r"__attribute(?:__)?\s*\(\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)\)"
# The look-ahead halves the time: a file has five megabytes, most of them names.
_STRUCTURE = re.compile(
    rf"""(?m)(?=[#R"'_ca:{{}}();])(?:^#.*|{_LITERAL}|{_ATTRIBUTE}|\b(?:constexpr|consteval|auto)\b|::|[{{}}();:])"""
)
# A macro can expand to `#pragma unroll`, which nvcc accepts anywhere in a line.
_TOKEN = re.compile(
    rf"(?m)^#.*|#pragma unroll(?: \d+)?|{_LITERAL}|{_ATTRIBUTE}"
    r"|\.?\d(?:[eEpP][+-]|[\w.'])*|\w+|::|<<<?|[<>]=|->|\S"
)
_LINE_MARKER = re.compile(r'\n# (\d+) "([^\n]*)"([ \d]*)(?=\n)')
_PLACES = re.compile(r"\b(?:global|device|host|constant|managed|shared)\b")
_LAYS_OUT = re.compile(r"aligned|packed|vector_size|mode\b")
_OWN_FOLDERS = ("../tree/", "../preludes/")
RECORDS = frozenset(("struct", "class", "union"))
_TYPES = RECORDS | {"enum"}
_KEYWORDS = frozenset(
    """void bool char short int long float double signed unsigned const volatile final noexcept alignas
    decltype sizeof static_assert template""".split()  # noqa: SIM905
)

Reached = dict[str, str]
"""A name in the source -> a kernel that depends on it."""

_EVERY_KERNEL = ""  # stands for the declarations that act on all, such as #pragma pack
# Types that are spelled alike and are not alike, besides `long` and `long double`.
_UNLIKE_TYPES = {
    Platform.WINDOWS: re.compile(
        r"wchar_t|wint_t|u?long[1-4](_\d+a)?|ulong|u?int_fast(16|32)_t|clock_t|off_t|ldiv_t|timeval|timespec|bitset"
    ),
    Platform.LINUX_AARCH64: re.compile("wchar_t"),
}
_LONG_ON_LINUX = {"int64_t", "uint64_t", "size_t", "ssize_t", "ptrdiff_t", "intptr_t", "uintptr_t"}
_QUALIFIERS = {"unsigned", "signed", "int", "const", "volatile"}
_INTEGER = re.compile(r"(?i)(0x[\da-f']+|[\d']+)([ul]*)")
_ONLY_PRINTS = re.compile(r'[^{]*\bvoid [^{]*\{ printf \( "[^"]*"(?: , \w+)* \) ; \}')
_HANDS_OVER = re.compile(r"cu(da)?(Launch|Memcpy)|<<<")


class DeviceFunction(NamedTuple):
    start: int
    body: int  # just inside its opening brace
    end: int  # at its closing brace


def device_functions(text: str) -> Iterator[DeviceFunction]:
    """The kernels and other functions of which no host code and no constant can ever run the body."""
    start, seen, parens, braces, body = 0, set[str](), 0, 0, 0
    for match in _STRUCTURE.finditer(text):
        token = match[0]
        if braces:
            braces += (token == "{") - (token == "}")
            if not braces and body:
                yield DeviceFunction(start, body, match.start())
                start, seen = match.end(), set()
        elif token in "()":
            parens += 1 if token == "(" else -1
            seen.add("parameters")
        elif parens:
            continue
        elif token == "{" and _is_device_only(seen):
            # After a colon, `member{1}` is an initialiser and not yet the body.
            before = _before(text, match.start())
            is_body = before != "=" and (":" not in seen or before in ")}.")
            braces, body = 1, match.end() if is_body else 0
        elif token in "{};" or (
            token == ":" and "parameters" not in seen and not seen & {"device", "global"}
        ):
            start, seen = match.end(), set()
        else:
            seen.update(_PLACES.findall(token) if token.startswith("__attribute") else [token])


def _is_device_only(seen: set[str]) -> bool:
    needed_by_host = seen & {"host", "constexpr", "consteval", "auto"}
    return "parameters" in seen and ("global" in seen or ("device" in seen and not needed_by_host))


def _before(text: str, position: int) -> str:
    """The last character of code before `position`."""
    recent = re.sub(r"(?m)^#.*", "", text[max(0, position - 600) : position])
    return recent.rstrip()[-1:]


def without_device_bodies(text: str) -> str:
    """The host side needs none of them, and clang refuses much that nvcc lets pass there."""
    parts, done = [], 0
    for function in device_functions(text):
        # Line markers tell clang which text is a system header's, and the line ends keep errors in place.
        lines = text[function.body : function.end].split("\n")
        parts += [text[done : function.body], "\n".join(n if n.startswith("# ") else "" for n in lines)]
        done = function.end
    return "".join([*parts, text[done:]])


class Token(NamedTuple):
    text: str
    place: str  # FILE:LINE
    device_only: bool


class Declaration(NamedTuple):
    tokens: tuple[Token, ...]
    head: tuple[str, ...]  # what stands outside every bracket, less the template's parameters
    unsure: bool = False  # where those parameters end

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(token.text for token in self.tokens)

    @property
    def is_function(self) -> bool:
        before = self.head[: self.head.index("(")] if "(" in self.head else None
        return before is not None and ("operator" in before or not {*before} & {"=", "typedef", *_TYPES})

    @property
    def can_reach_a_kernel(self) -> bool:
        """False for what only the host can use: its own functions and variables."""
        marks = {"__global__", "__device__", "constexpr", "consteval"}
        if not self.is_function or self.words[-1] == ";":  # as `const int size(64);` looks like one
            marks |= {"__constant__", "__managed__", "__shared__", "const", "typedef", "using", *_TYPES}
            marks |= {"concept", "namespace"}
        return not marks.isdisjoint(self.head) or self.acts_on_all

    @property
    def only_prints(self) -> bool:
        return self.is_function and bool(_ONLY_PRINTS.fullmatch(" ".join(self.words)))

    @property
    def is_literal_operator(self) -> bool:
        """C++ itself prescribes `long double` or `unsigned long long` for its parameter."""
        return ("operator", '""') in zip(self.head, self.head[1:], strict=False)

    @property
    def acts_on_all(self) -> bool:
        return self.unsure or self.words[0].startswith("#") or self.words[:2] == ("using", "namespace")

    @property
    def names(self) -> set[str]:
        """What it may declare: rather too many names than too few."""
        if "enum" in self.head or "operator" in self.head or "typedef" in self.head:
            words = self.words
        else:
            words = self.head[: self.head.index("(") + 1] if self.is_function else self.head
        declared = {
            word
            for before, word, after in zip(("", *words), words, (*words[1:], ""), strict=False)
            if after in ("(", "=", ";", ",", "[", "{", "}", ":", "<")
            or before in _TYPES
            or (before, after) == ("*", ")")
            or "operator" in self.head
        }
        return {word for word in declared if word.isidentifier()} - _KEYWORDS


def declarations(text: str, more: tuple[str, ...] = ()) -> list[Declaration]:
    """Those in the package's own files and in paths that begin as one of `more`, with namespaces left out."""
    found: list[Declaration] = []
    tokens: list[Token] = []
    head: list[str] = []
    depth = angles = 0
    unsure = False
    for token in _own_tokens(text, more):
        word = token.text
        opens_scope = word == "{" and ("namespace" in head[:2] or head == ["extern", '"C"'])
        if not depth and (opens_scope or word == "}"):
            tokens, head = [], []
            continue
        tokens.append(token)
        if angles and not depth and word in "{;":  # a `<` in a default argument was no bracket
            head, angles, unsure = [*head, "("], 0, True
        if not depth and (angles or (word == "<" and head[-1:] == ["template"])):
            angles += (word == "<") - (word == ">")
        elif not depth and not (word == "(" and head[-1:] in (["alignas"], ["decltype"])):
            head.append(word)
        depth += (word in ("(", "{", "[")) - (word in (")", "}", "]"))
        if depth or not (word in (";", "}") or word.startswith("#")):
            continue
        declaration = Declaration(tuple(tokens), tuple(head), unsure)
        if word != "}" or (declaration.is_function and not _ends_an_initialiser(declaration)):
            found.append(declaration)
            tokens, head, unsure = [], [], False
    return found


def _ends_an_initialiser(declaration: Declaration) -> bool:
    """Such as the first braces of `Pair::Pair() : first{1} {}`."""
    head = declaration.head
    return ":" in head and head[-2] not in ("(", "{", ".")


def _own_tokens(text: str, more: tuple[str, ...]) -> Iterator[Token]:
    own, marks = _own_text(text, more)
    starts = [start for start, _, _ in marks]
    functions = list(device_functions(own))
    function_starts = [function.start for function in functions]
    mark, counted, line = -1, 0, 0
    for match in _TOKEN.finditer(own):
        at = match.start()
        if (current := bisect.bisect_right(starts, at) - 1) != mark:
            mark, counted, line = current, starts[current], marks[current][2]
        counted, line = at, line + own.count("\n", counted, at)
        inside = bisect.bisect_right(function_starts, at) - 1
        device_only = inside >= 0 and at <= functions[inside].end
        for word in _telling_words(match[0]):
            yield Token(word, f"{marks[mark][1]}:{line}", device_only)


def _own_text(text: str, more: tuple[str, ...]) -> tuple[str, list[tuple[int, str, int]]]:
    """Also each piece's start in that text, with its file and the line before its first."""
    _, *fields = _LINE_MARKER.split(text)
    pieces, marks, length = [], [], 0
    is_own = [True]  # of each open file. By entering and leaving, as #line can give a file any name.
    for line, file, flags, piece in zip(*(fields[n::4] for n in range(4)), strict=True):
        if flags.startswith(" 1"):
            is_own.append(file.startswith((*_OWN_FOLDERS, *more)))
        elif flags.startswith(" 2"):
            is_own.pop()
        if is_own[-1]:
            marks.append((length, file.removeprefix(_OWN_FOLDERS[0]), int(line) - 1))
            pieces.append(piece)
            length += len(piece)
    return "".join(pieces), marks


def _telling_words(token: str) -> list[str]:
    """Pragmas and attributes count only where they place or lay out something."""
    if token.startswith("#"):
        return ["".join(token.split())] if re.match(r"#\s*pragma\s+(pack|ms_struct)", token) else []
    if not token.startswith("__attribute"):
        return ["0" if token == "__null" else token]  # NULL, which is 0 for MinGW
    if _LAYS_OUT.search(token):
        return ["alignas", *re.findall(r"\w+|\S", token.partition("(")[2][:-1])]
    return [f"__{place}__" for place in _PLACES.findall(token)]


def named_by(kernels: Iterable[str]) -> Reached:
    """`kernels` are as C++ writes them, so their templates' arguments count too."""
    return {
        name: kernel for kernel in kernels for name in (_EVERY_KERNEL, *re.findall(r"[A-Za-z_]\w*", kernel))
    }


def check_source(
    start: Mapping[str, str], linux: Sequence[Declaration], target: Sequence[Declaration], platform: Platform
) -> Reached:
    """Follows every name from `start`, and returns all that it met."""
    ours, theirs = _by_name(target), _by_name(linux)
    aliased = platform == Platform.WINDOWS and any(
        _LONG_ON_LINUX.intersection(found.words) for found in target
    )
    reached, pending = dict(start), sorted(start)
    while pending:
        name = pending.pop()
        here, kernel = ours.get(name, []), reached[name]
        for reason in (
            *_unlike_text(here, theirs.get(name, []), platform),
            *(reason for found in here for reason in _unlike_meaning(found, platform)),
            *(_tells_long_long_apart(here) if aliased else ()),
        ):
            raise Disagreement(f"the kernel {kernel}", reason)
        fresh = {word for found in here for word in found.words if word in ours or word in theirs} - {
            *reached
        }
        reached |= dict.fromkeys(fresh, kernel)
        pending += sorted(fresh)
    _check_launchers(target, reached, platform)
    return reached


def _check_launchers(target: Iterable[Declaration], reached: Reached, platform: Platform) -> None:
    """A function can hand a kernel memory that has no type, or say how much of it there is."""
    for found in target:
        if found.is_function and not found.can_reach_a_kernel and any(map(_HANDS_OVER.match, found.words)):
            for reason in _unlike_meaning(found, platform, computes_alone=True):
                kernel = next((reached[word] for word in found.words if _is_called(word, reached)), None)
                thing = (
                    f"the kernel {kernel}" if kernel else f"what {', '.join(found.names)} hands to the GPU"
                )
                raise Disagreement(thing, reason)


def _is_called(word: str, reached: Reached) -> bool:
    return bool(word in reached and re.search(rf"\b{word}(<|\(|$)", reached[word]))


def _by_name(declarations: Iterable[Declaration]) -> dict[str, list[Declaration]]:
    found = defaultdict(list)
    for declaration in declarations:
        if declaration.can_reach_a_kernel and not declaration.only_prints:
            for name in {_EVERY_KERNEL} if declaration.acts_on_all else declaration.names:
                found[name].append(declaration)
    return found


def _unlike_text(
    ours: Sequence[Declaration], theirs: Sequence[Declaration], platform: Platform
) -> Iterator[str]:
    tokens = ([token for found in side for token in found.tokens] for side in (ours, theirs))
    for our, their in zip_longest(*tokens):
        if not (our and their and our.text == their.text):
            linux, target = (
                f"`{token.text}` ({token.place})" if token else "nothing" for token in (their, our)
            )
            yield f"it depends on source that reads {linux} for the GPU, and {target} for {platform.label}"
            return


def _tells_long_long_apart(declarations: Sequence[Declaration]) -> Iterator[str]:
    """int64_t is `long long` on Windows and not in the GPU code, so they would pick different variants."""
    shared = [found for found in declarations if not all(token.device_only for token in found.tokens)]
    overloaded = sum(found.is_function for found in shared) > 1
    for found in shared:
        outside = " ".join(takewhile(lambda word: word != "{", found.words))
        is_variant = not found.is_literal_operator and "long long" in (
            outside if overloaded else " ".join(found.head) * (found.words[0] == "template")
        )
        if is_variant or re.search(r"is_same\w* <[^;{]*long long", " ".join(found.words)):
            yield (
                f"it depends on code that singles out `long long` ({found.tokens[0].place}), "
                "which is int64_t on Windows and not in the GPU code"
            )


def _unlike_meaning(found: Declaration, platform: Platform, *, computes_alone: bool = False) -> Iterator[str]:
    """Code that only one side runs may compute with such a type, but not lay out memory with it."""
    tokens = [token for token in found.tokens if token.text not in _QUALIFIERS]
    words = [token.text for token in tokens]
    first = words.index(")") if found.is_literal_operator else 0
    for at, token in enumerate(tokens[first:], first):
        if token.text == "__managed__":
            yield f"it uses a __managed__ variable ({token.place}), which clang cannot register"
        alone = computes_alone or token.device_only
        if (_is_unlike_type(words, at, platform) and not (alone and _is_only_a_value(words, at))) or (
            platform == Platform.WINDOWS and not alone and _may_pass_32_bits(words, at)
        ):
            yield (
                f"it depends on `{token.text}` ({token.place}), "
                f"whose size or meaning on {platform.label} is not the one in the GPU code"
            )


def _is_unlike_type(words: Sequence[str], at: int, platform: Platform) -> bool:
    if words[at] != "long":
        return bool(_UNLIKE_TYPES[platform].fullmatch(words[at]))
    beside = (*words[at - 1 : at], *words[at + 1 : at + 2])
    return "double" in beside or (platform == Platform.WINDOWS and "long" not in beside)


def _is_only_a_value(words: Sequence[str], at: int) -> bool:
    """A cast of a value, a result, or a plain variable that nothing measures or points to."""
    before, after = " ".join(words[max(0, at - 2) : at]), " ".join(words[at + 1 :]).removeprefix("double ")
    if after.startswith(")"):
        return before.endswith("(") and not before.startswith(("sizeof", "alignof"))
    if after.startswith(">"):
        return bool(re.fullmatch(r"(static_cast|reinterpret_cast|min|max|numeric_limits) <", before))
    if after.startswith("("):
        return not after.startswith(("( *", "( &"))
    declared = re.match(r"(\w+) ([=;,){(])", after)
    if not declared or "typedef" in before or (declared[2] != "(" and _is_a_member(words, at)):
        return False
    statement = after.partition(";")[0] if declared[2] in "=," and ")" not in after.partition(";")[0] else ""
    exposed = rf"(?:sizeof|decltype|[(,={{] &) (?:\( )?{declared[1]}\b"
    return not (re.search(r", (\*|\w+ \[)", statement) or re.search(exposed, after))


def _is_a_member(words: Sequence[str], at: int) -> bool:
    depth = 0
    for position in range(at - 1, -1, -1):
        depth += (words[position] in ")}") - (words[position] in "({")
        if depth < 0:
            opening = takewhile(lambda word: word not in ";{})", reversed(words[:position]))
            return words[position] == "{" and not RECORDS.isdisjoint(opening)
    return False


def _may_pass_32_bits(words: Sequence[str], at: int) -> bool:
    """Whether a literal such as 1UL is in a sum that could leave the 32 bits that it has on Windows."""
    literal = _INTEGER.fullmatch(words[at])
    if not literal or literal[2].lower().count("l") != 1:
        return False

    def in_the_sum(word: str) -> bool:
        return word in ("*", "+", "-", "~", "<<", "(", ")") or bool(_INTEGER.fullmatch(word))

    run = [*reversed([*takewhile(in_the_sum, reversed(words[:at]))]), *takewhile(in_the_sum, words[at:])]
    terms = [word for word in run if word not in "()"]
    if {"-", "~"} & {*terms} or not (_INTEGER.fullmatch(terms[0]) and _INTEGER.fullmatch(terms[-1])):
        return True
    bound = 1
    for operator, term in zip(["*", *terms], terms, strict=False):
        if number := _INTEGER.fullmatch(term):
            value = int(number[1].replace("'", ""), 16 if "x" in term.lower() else 10)
            bound = (
                bound << min(value, 64)
                if operator == "<<"
                else bound * max(value, 2 if operator == "+" else 1)
            )
    return len(terms) > 1 and bound >= 1 << 31
