"""Turn what an audit saw at the strict level into grants, and lists of what is shared."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kofferdam.kallsyms.btf import AGGREGATES, Field
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.learn.audit import Training, Write
from kofferdam.learn.calls import pattern_for
from kofferdam.learn.flags import Flag
from kofferdam.sgt.policy import writer
from kofferdam.sgt.rules import MAX_TYPE_SLACK, Memory, memory_word
from kofferdam.sgt.table import REST, Compartment, Sgt
from kofferdam.support.errors import some

KMALLOC = "kmalloc-"
# Caches whose name does not give their type away.
TYPES = {"skbuff_head_cache": "sk_buff", "filp": "file", "net_namespace": "net"}
SUFFIX = re.compile(r"_(cachep?|jar|pool)$")
# A member that is larger than this is named by its own members.
LARGEST_FIELD = 32
# Kinds of memory for which a grant cannot be narrowed, and all that it then opens.
BROAD = {
    Memory.PAGES: "any page that is no slab and no file's, those of processes among them",
    Memory.VMALLOC: "all of vmalloc's memory, other tasks' stacks among it",
    Memory.MODULES: "the static data of every module outside",
}
# If this many functions wrote a broad kind of memory, the whole module gets the grant.
MANY_WRITERS = 4
# A function whose stores have faulted this often is listed in checked_stores.
HOT = 50


class Subject(NamedTuple):
    """What one grant is about."""

    memory: Memory
    # The name of a slab cache or a variable.
    name: str = ""
    type: str = ""

    @property
    def breadth(self) -> str | None:
        if self.name.startswith(KMALLOC):
            return f"every object in {self.name}, whatever it is"
        return BROAD.get(self.memory)


class Grants(NamedTuple):
    tables: list[list[str]]
    flags: list[Flag]


@dataclass(frozen=True)
class StrictLearner:
    kernel: Kernel
    sgt: Sgt
    training: Training
    compartment: Compartment
    tight: bool

    def _patterns(self, names: Iterable[str], known: Collection[str]) -> list[str]:
        wanted = set(names)
        found = (pattern_for(name, set(known) - wanted) for name in sorted(wanted))
        return list(filter(None, found))

    def _routines(self) -> set[str]:
        own = (r for gates, r in self.sgt.routines if gates.compartment == self.compartment)
        return {routine.name for routine in own}

    def _owners(self, pairs: Iterable[tuple[str, str]]) -> list[str]:
        seen = [pair for pair in pairs if pair[0] in self.compartment.modules]
        functions = (function for _, function in seen if function != REST)
        modules = sorted(module for module, function in seen if function == REST)
        return modules + self._patterns(functions, {*self._routines(), *self.compartment.modules})

    def shared(self) -> list[str]:
        return self._owners(self.training.shared)

    def shared_with(self) -> dict[str, list[str]]:
        seen = sorted(self.training.sharers)
        return {
            other: self._owners((module, name) for module, name, by in seen if by == other)
            for _, _, other in seen
        }

    def sharing_flags(self) -> Iterator[Flag]:
        for module, function, other in sorted(self.training.sharers):
            if module in self.compartment.modules:
                what = "the static data of" if function == REST else f"what {function} allocates in"
                yield Flag(f"shared_with lets compartment {other} write {what} {module}.")

    def unvetted(self) -> list[str]:
        modules = self.compartment.modules
        seen = (function for module, function in self.training.pointers if module in modules)
        return self._patterns(seen, {c for m in modules for c in self.training.members[m].calls})

    def checked(self) -> list[str]:
        counts = self.training.stores.items()
        hot = (f for (m, f), count in counts if m in self.compartment.modules and count >= HOT)
        return self._patterns(set(hot) - {REST}, self._routines())

    def _type_of(self, name: str, size: int) -> str:
        for guess in (TYPES.get(name, name), SUFFIX.sub("", name)):
            if (whole := self.kernel.btf.field(guess)) and 0 <= size - whole.size < MAX_TYPE_SLACK:
                return guess
        return ""

    def _subject(self, write: Write) -> tuple[Subject, int]:
        """What a write hit, and the offset within it."""
        kernel = self.kernel
        if write.memory is Memory.OBJECT:
            type_ = self._type_of(write.cache, write.object_size)
            return Subject(write.memory, write.cache, type_), write.offset
        if write.memory not in (Memory.VARIABLE, Memory.PER_CPU_VARIABLE):
            return Subject(write.memory), 0
        address = write.offset + (kernel.text.start if write.memory is Memory.VARIABLE else 0)
        start, _, name = kernel.symbol_at(address)
        type_ = self._type_of(name, kernel.end_of(start) - start)
        return Subject(Memory.VARIABLE, name, type_), address - start

    def _field_at(self, whole: Field, offset: int) -> str | None:
        btf = self.kernel.btf
        holders = [
            (member.bit_size, name, member)
            for name, member in btf.members(whole.type)
            if member.offset <= offset and 8 * offset < member.bit_offset + member.bit_size
        ]
        if not holders:
            return None
        _, name, member = min(holders)
        if member.size > LARGEST_FIELD and btf.describe(member.type).kind in AGGREGATES:
            inner = self._field_at(member, offset - member.offset)
            return f"{name}.{inner}" if inner else name
        return name

    def _keys(self, subject: Subject, offsets: set[int]) -> dict[str, object]:
        if not subject.name:
            return {"memory": memory_word(subject.memory)}
        keys: dict[str, object] = {
            "cache" if subject.memory is Memory.OBJECT else "variable": subject.name
        }
        if subject.type:
            whole = self.kernel.field(subject.type)
            fields = dict.fromkeys(self._field_at(whole, offset) for offset in sorted(offsets))
            # A write that begins in padding belongs to no field.
            if all(offset < whole.size for offset in offsets):
                keys |= {"type": subject.type} | ({} if None in fields else {"fields": [*fields]})
        return keys

    def _writers(self, subject: Subject, writers: set[tuple[str, str]]) -> list[str]:
        """The `function` list of a grant.

        Most cover whole modules, as other work takes other paths.
        """
        functions = {function for _, function in writers}
        is_narrow = self.tight or (subject.breadth and len(functions) < MANY_WRITERS)
        if not is_narrow:
            return [f"{module}:*" for module in self.compartment.modules]
        others = self._routines() - functions
        patterns = ((m, "[*]" if f == REST else pattern_for(f, others)) for m, f in sorted(writers))
        return [f"{module}:{pattern}" for module, pattern in patterns if pattern]

    def grants(self) -> Grants:
        writes = [w for w in self.training.writes if w.module in self.compartment.modules]
        sizes: dict[str, set[str]] = {}
        for write in writes:
            if write.cache.startswith(KMALLOC):
                sizes.setdefault(write.function, set()).add(write.cache)
        writers: dict[Subject, set[tuple[str, str]]] = {}
        offsets: dict[Subject, set[int]] = {}
        for write in writes:
            subject, offset = self._subject(write)
            # A function that fills buffers of two sizes fills those of any.
            if subject.name.startswith(KMALLOC) and len(sizes[write.function]) > 1:
                subject = subject._replace(name=f"{KMALLOC}*")
            writers.setdefault(subject, set()).add((write.module, write.function))
            offsets.setdefault(subject, set()).update(range(offset, offset + max(write.size, 1)))
        found = Grants([], [])
        for subject in sorted(writers):
            found.flags.extend(self._flags(subject))
            if subject.memory is Memory.VARIABLE and len(self.kernel.addresses(subject.name)) > 1:
                continue
            seen = sorted({function for _, function in writers[subject]})
            keys = {"function": self._writers(subject, writers[subject])}
            table = writer.table("[[grant]]", keys | self._keys(subject, offsets[subject]))
            found.tables.append([*writer.comment(f"Learned from {some(seen)}"), *table])
        return found

    def _flags(self, subject: Subject) -> Iterator[Flag]:
        name = self.compartment.name
        if subject.breadth:
            yield Flag(f"a grant lets {name} write {subject.breadth}.")
        if subject.memory is Memory.VARIABLE and len(self.kernel.addresses(subject.name)) > 1:
            yield Flag(f"{name} wrote to {subject.name}, but several symbols have that name.")
