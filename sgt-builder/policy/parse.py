"""Read a policy file. docs/reference/policy.md describes the language."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kofferdam.lifter.module import NAME, canonical
from kofferdam.sgt.keys import Level
from kofferdam.sgt.policy import values
from kofferdam.sgt.policy.checks import Block, Check, read_block, read_check
from kofferdam.sgt.policy.grants import GrantRule, read_grant
from kofferdam.sgt.policy.seal import SealRules, read_seal
from kofferdam.sgt.policy.toml import Node, decode, load, wrong
from kofferdam.sgt.policy.values import Pattern
from kofferdam.sgt.policy.views import ViewRules, read_views
from kofferdam.sgt.rules import CORE, MAX_TRUSTED, Response
from kofferdam.support.errors import InputError

FORMAT = 1
RESERVED_NAMES = (CORE, "monitor", "all")
POLICY_KEYS = (
    "format",
    "doubtful_writes",
    "compartment",
    "check",
    "block",
    "grant",
    "outside",
    "seal",
    "program",
    "views",
)
GROUP_KEYS = (
    "modules",
    "level",
    "on_violation",
    "can_call",
    "deny_calls",
    "writable_by",
    "heap",
    "doubtful_writes",
    "enforcement",
)
BUILT_IN_KEYS = ("functions", "objects")
STRICT_KEYS = ("private_memory", "shared", "shared_with", "unvetted_calls", "checked_stores")
OUTSIDE_KEYS = ("on_sensitive", "trusted", "doubtful_writes")
RESPONSES = {response.name.lower(): response for response in Response}
AUTO, KEYS, SOFTWARE = ENFORCEMENTS = ("auto", "keys", "software")


class Group(NamedTuple):
    name: str
    modules: tuple[Pattern, ...]
    on_violation: Response = Response.KILL
    # None allows every call that the compartment's modules import.
    can_call: tuple[Pattern, ...] | None = None
    deny_calls: tuple[Pattern, ...] = ()
    writable_by: tuple[Pattern, ...] = ()
    private_heap: bool = True
    level: Level = Level.GUARDED
    shared: tuple[Pattern, ...] = ()
    unvetted_calls: tuple[Pattern, ...] = ()
    checked_stores: tuple[Pattern, ...] = ()
    # Other compartments, each with the names of what it may write.
    shared_with: tuple[tuple[Pattern, tuple[Pattern, ...]], ...] = ()
    # The functions and variables of vmlinux that belong to the compartment.
    functions: tuple[Pattern, ...] = ()
    objects: tuple[Pattern, ...] = ()
    # None means the setting at the policy's top level.
    refuses_doubtful: bool | None = None
    enforcement: str = AUTO


@dataclass(frozen=True)
class Policy:
    groups: tuple[Group, ...] = ()
    checks: tuple[Check, ...] = ()
    blocks: tuple[Block, ...] = ()
    trusted: tuple[Pattern, ...] = ()
    refuses_sensitive: bool = False
    text: str = f"format = {FORMAT}\n"
    grants: tuple[GrantRule, ...] = ()
    seal: SealRules = field(default_factory=SealRules)
    views: ViewRules = field(default_factory=ViewRules)
    # The default for compartments with no setting of their own, and for code in no compartment.
    refuses_doubtful: bool = False
    outside_refuses_doubtful: bool | None = None

    def refusing(self, compartments: Iterable[str]) -> frozenset[str]:
        """Among these compartments and CORE, the ones whose doubtful accesses are refused."""
        own = {group.name: group.refuses_doubtful for group in self.groups}
        own[CORE] = self.outside_refuses_doubtful
        return frozenset(
            name
            for name in (*compartments, CORE)
            if (self.refuses_doubtful if own.get(name) is None else own[name])
        )

    def enforced_by(self, enforcement: str) -> frozenset[str]:
        return frozenset(group.name for group in self.groups if group.enforcement == enforcement)

    @property
    def built_in(self) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.functions)

    @property
    def levels(self) -> dict[str, Level]:
        return {group.name: group.level for group in self.groups if group.level}


def _calls(keys: dict[str, Node]) -> tuple[tuple[Pattern, ...] | None, tuple[Pattern, ...]]:
    denied = values.names(keys["deny_calls"]) if "deny_calls" in keys else ()
    if "can_call" not in keys:
        return None, denied
    allowed = values.names(keys["can_call"])
    for text, line in denied:
        if other := next((other for other in allowed if other.text == text), None):
            cause = f"{text} is in both can_call and deny_calls, here and at line {other.line}"
            raise wrong(line, f"{cause}; keep one")
    return tuple(Pattern(CORE, p.line) if p.text.lower() == CORE else p for p in allowed), denied


def _says(keys: dict[str, Node], key: str, default: str, other: str) -> bool:
    return key in keys and values.choice(keys[key], (default, other)) == other


def _refuses_doubtful(keys: dict[str, Node]) -> bool | None:
    return _says(keys, "doubtful_writes", "report", "refuse") if "doubtful_writes" in keys else None


def _level(keys: dict[str, Node]) -> Level:
    if _says(keys, "level", "guarded", "strict"):
        return Level.HIDDEN if _says(keys, "private_memory", "readable", "hidden") else Level.STRICT
    for key in STRICT_KEYS:
        if key in keys:
            raise wrong(keys[key].line, f'{key} needs level = "strict"')
    return Level.GUARDED


def _against_level(keys: dict[str, Node], key: str, cause: str) -> InputError:
    line = keys["level"].line
    return wrong(keys[key].line, f"a strict compartment {cause}, and line {line} makes this one so")


def _sharers(node: Node) -> tuple[tuple[Pattern, tuple[Pattern, ...]], ...]:
    lists = values.table(node, 'shared_with.COMPARTMENT = ["NAME", ...]', None).values()
    return tuple((Pattern(item.key.strip(), item.line), values.names(item)) for item in lists)


def _built_in(keys: dict[str, Node]) -> tuple[tuple[Pattern, ...], tuple[Pattern, ...]]:
    functions, objects = (values.names(keys[key]) if key in keys else () for key in BUILT_IN_KEYS)
    if objects and not functions:
        raise wrong(keys["objects"].line, 'objects needs functions = ["NAME", ...]')
    lacking = {
        "can_call": None,
        "deny_calls": None,
        "level": "strict",
        "on_violation": "quarantine",
        "enforcement": SOFTWARE,
    }
    for key, word in lacking.items() if functions else ():
        if key in keys and word in (None, str(keys[key].value).strip().lower()):
            raise wrong(
                keys[key].line,
                f"a compartment with functions of vmlinux cannot have {word or key}; "
                f"a [[check]] or a [[block]] can name any of those at line {functions[0].line}",
            )
    return functions, objects


def _group(node: Node) -> Group:
    name = node.key
    if name.lower() in GROUP_KEYS and not isinstance(node.value, dict):
        raise wrong(node.line, f"{name} belongs to a named compartment; write [compartment.NAME]")
    if not NAME.fullmatch(canonical(name)) or name.lower() in RESERVED_NAMES:
        raise wrong(
            node.line,
            f"{name!r} cannot name a compartment; use up to 55 letters, digits, "
            f"- and _, and none of {', '.join(RESERVED_NAMES)}",
        )
    keys = values.table(node, f"[compartment.{name}]", (*GROUP_KEYS, *BUILT_IN_KEYS, *STRICT_KEYS))
    functions, objects = _built_in(keys)
    modules = keys.get("modules", node)
    if not (functions and modules is node) and not (
        isinstance(modules.value, list) and modules.value
    ):
        raise wrong(modules.line, f'compartment {name} needs modules = ["NAME", ...]')
    response = values.choice(keys["on_violation"], RESPONSES) if "on_violation" in keys else "kill"
    writers, shared, unvetted, checked = (
        values.names(keys[key]) if key in keys else ()
        for key in ("writable_by", "shared", "unvetted_calls", "checked_stores")
    )
    is_private = not _says(keys, "heap", "private", "general")
    level = _level(keys)
    if level and not is_private:
        raise _against_level(keys, "heap", "cannot write the general heap")
    refuses = _refuses_doubtful(keys)
    if level and refuses is False:
        raise _against_level(keys, "doubtful_writes", "refuses all doubtful writes")
    way = values.choice(keys["enforcement"], ENFORCEMENTS) if "enforcement" in keys else AUTO
    if level and way == SOFTWARE:
        raise _against_level(keys, "enforcement", "needs keys")
    can_call, deny_calls = _calls(keys)
    return Group(
        name=name,
        shared_with=_sharers(keys["shared_with"]) if "shared_with" in keys else (),
        modules=() if modules is node else values.names(modules),
        on_violation=RESPONSES[response],
        can_call=can_call,
        deny_calls=deny_calls,
        writable_by=writers,
        private_heap=is_private,
        level=level,
        shared=shared,
        unvetted_calls=unvetted,
        checked_stores=checked,
        functions=functions,
        objects=objects,
        refuses_doubtful=bool(level) or refuses,
        enforcement=way,
    )


def _outside(keys: dict[str, Node]) -> tuple[tuple[Pattern, ...], bool]:
    trusted = values.names(keys["trusted"]) if "trusted" in keys else ()
    if len(trusted) > MAX_TRUSTED:
        raise wrong(trusted[MAX_TRUSTED].line, f"at most {MAX_TRUSTED} modules can be trusted")
    return trusted, _says(keys, "on_sensitive", "report", "refuse")


def top_level(document: Node) -> dict[str, Node]:
    keys = values.table(document, "", None)
    version = keys.get("format")
    # A later format may have other keys, so check the format before the keys.
    if version and (given := values.number(version).value) != FORMAT:
        raise wrong(version.line, f"format is {given}, but this release reads format = {FORMAT}")
    values.table(document, "", POLICY_KEYS)
    if version is None:
        raise wrong(1, f"the policy must start with format = {FORMAT}")
    return keys


def _rules(keys: dict[str, Node], kind: str) -> list[Node]:
    return values.items(keys[kind], f"[[{kind}]], with two brackets") if kind in keys else []


def parse_policy(data: bytes) -> Policy:
    text = decode(data)
    return read_policy(load(text), text)


def read_policy(document: Node, text: str) -> Policy:
    keys = top_level(document)
    node = keys.get("compartment")
    compartments = values.table(node, "[compartment.NAME]", None) if node else {}
    outside = values.table(keys["outside"], "[outside]", OUTSIDE_KEYS) if "outside" in keys else {}
    return Policy(
        tuple(map(_group, compartments.values())),
        tuple(map(read_check, _rules(keys, "check"))),
        tuple(map(read_block, _rules(keys, "block"))),
        *_outside(outside),
        text,
        tuple(map(read_grant, _rules(keys, "grant"))),
        read_seal(keys.get("seal")),
        read_views(keys.get("program"), keys.get("views")),
        bool(_refuses_doubtful(keys)),
        _refuses_doubtful(outside),
    )
