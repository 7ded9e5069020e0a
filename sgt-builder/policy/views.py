"""Read a policy's [program.NAME] tables, and [views]."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

from kofferdam.lifter.module import NAME, canonical
from kofferdam.sgt.policy import values
from kofferdam.sgt.policy.toml import Node, wrong
from kofferdam.sgt.policy.values import Pattern
from kofferdam.sgt.rules import MAX_PATH, MAX_PROGRAMS, NO_USER, Response

SELECTORS = ("executable", "cgroup", "user")
KEYS = (*SELECTORS, "on_violation", "modules", "reached")
RESPONSES = ("kill", "log", "panic")
CGROUP_MOUNT = "/sys/fs/cgroup/"


class ProgramRules(NamedTuple):
    name: str
    line: int
    executable: str = ""
    cgroup: str = ""
    user: int = NO_USER
    on_violation: Response = Response.KILL
    modules: tuple[Pattern, ...] = ()
    # Each system call, with the functions that a profile saw in it.
    reached: tuple[tuple[Pattern, tuple[Pattern, ...]], ...] = ()


class ViewRules(NamedTuple):
    programs: tuple[ProgramRules, ...] = ()
    unchecked: tuple[Pattern, ...] = ()


def _path(node: Node | None) -> str:
    if node is None:
        return ""
    path = node.value.strip() if isinstance(node.value, str) else ""
    if not path.startswith("/") or "\0" in path:
        raise wrong(node.line, f'{node.key} takes one path in quotes, which starts with "/"')
    if len(path.encode(errors="replace")) >= MAX_PATH:
        raise wrong(node.line, f"{node.key} takes a path of less than {MAX_PATH} bytes")
    return posixpath.normpath(f"/{path.lstrip('/')}")


def _program(node: Node) -> ProgramRules:
    name = node.key
    if name.lower() in KEYS and not isinstance(node.value, dict):
        raise wrong(node.line, f"{name} belongs to a named program; write [program.NAME]")
    if not NAME.fullmatch(canonical(name)):
        raise wrong(
            node.line, f"{name!r} cannot name a program; use up to 55 letters, digits, -, _"
        )
    keys = values.table(node, f"[program.{name}]", KEYS)
    if keys.keys().isdisjoint(SELECTORS):
        raise wrong(node.line, f"program {name} needs an executable, a cgroup or a user")
    cgroup = _path(keys.get("cgroup"))
    if f"{cgroup}/".startswith(CGROUP_MOUNT):
        raise wrong(keys["cgroup"].line, f"give the cgroup without {CGROUP_MOUNT[:-1]} in front")
    response = values.choice(keys["on_violation"], RESPONSES) if "on_violation" in keys else "kill"
    example = 'reached.CALL = ["FUNCTION", ...]'
    calls = values.table(keys["reached"], example, None).values() if "reached" in keys else ()
    return ProgramRules(
        name,
        node.line,
        _path(keys.get("executable")),
        cgroup,
        values.number(keys["user"], 0, NO_USER - 1).value if "user" in keys else NO_USER,
        Response[response.upper()],
        values.names(keys["modules"]) if "modules" in keys else (),
        tuple((Pattern(call.key.strip(), call.line), values.names(call)) for call in calls),
    )


def read_views(programs: Node | None, views: Node | None) -> ViewRules:
    nodes = list(values.table(programs, "[program.NAME]", None).values()) if programs else []
    if len(nodes) > MAX_PROGRAMS:
        raise wrong(nodes[MAX_PROGRAMS].line, f"at most {MAX_PROGRAMS} programs can be confined")
    keys = values.table(views, "[views]", ("unchecked",)) if views else {}
    if views and not nodes:
        raise wrong(views.line, "[views] needs a [program.NAME]")
    unchecked = values.names(keys["unchecked"]) if "unchecked" in keys else ()
    return ViewRules(tuple(map(_program, nodes)), unchecked)
