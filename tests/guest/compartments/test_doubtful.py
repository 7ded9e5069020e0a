"""Doubtful accesses work as on stock, closed memory is refused, and a refusal shows as failure."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest
from iced_x86 import Decoder, Mnemonic

from kofferdam.kallsyms.elf import parse_elf
from kofferdam.sgt.keys import Key
from kofferdam.validation.guests.guest import GuestDied
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.witness.memory import PAGE_SIZE, observe
from tests.harness.bundles import NEWEST, add_refusing, make_bundles, refusing
from tests.harness.faults import KILLED, Driver
from tests.harness.guests import add_fixtures, boot_machine
from tests.harness.setups.vendor_fault import CORE_FILE, CORE_VARIABLE
from tests.harness.status import new_events, status

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

INSIDE, OUTSIDE = "writer", "writer_outside"
SHARED = ("lent_scalar", "lent_object", "lent_page", "lent_area")
OFTEN, SUMMED, SITES = 2000, 24, 300
TRACING, PROBES = "cd /sys/kernel/tracing", "events/kprobes/enable"
# The opcode of insb, and what the monitor puts in its place.
INS, TRAP = 0x6C, 0x16
FILLER = 0x5A5A5A5A5A5A5A5A


class Outcome(NamedTuple):
    status: int
    result: int


@pytest.fixture(scope="session")
def lending(stock, tmp_path_factory):
    modules = [str(stock.fixture(name)) for name in ("lender", INSIDE)]
    return make_bundles(stock, modules, tmp_path_factory.mktemp("doubtful"))


@contextmanager
def booted(stock, machine, way):
    root = machine.root([])
    add_refusing(root, machine)
    add_fixtures(root, stock, OUTSIDE, "blob")
    with boot_machine(machine, root) as guest:
        mode = Mode.STOCK if way == "stock" else Mode.ENFORCE
        machine.start(guest, mode, attach=way == "attached", software=way == "software")
        if way == "attached":
            # What lender allocated before it was attached lies in the general heap.
            guest.run("rmmod lender; modprobe lender")
        guest.run(f"insmod {OUTSIDE}.ko")
        yield guest


@pytest.fixture
def unprotected(stock, lending, file_guests):
    return file_guests.get("stock", lambda: booted(stock, lending, "stock"))


KEYED = ("rewritten", pytest.param("attached", marks=pytest.mark.boots))
# Software checks see no read, no port input and no paravirtual call.
needs_keys = pytest.mark.parametrize("guest", KEYED, indirect=True)


@pytest.fixture(params=[*KEYED, pytest.param("software", marks=pytest.mark.boots)])
def guest(request, stock, lending, file_guests):
    return file_guests.get(request.param, lambda: booted(stock, lending, request.param))


def do(guest, operation, address=0, number=0, context="", module=INSIDE):
    writer = Driver(guest, module)
    return Outcome(writer.commit(operation, address, number, context).status, writer.result())


def lender(guest):
    """The address and the first word of each piece of lender's memory."""
    rows = (line.split() for line in guest.read("/proc/lender").splitlines())
    return {name: (int(address), int(value)) for name, address, value in rows}


def summary(events):
    return [(e["kind"], e["compartment"], e["access"], e["owner"], e["action"]) for e in events]


def doubtful(compartment, access, owner):
    return ("doubtful", compartment, access, owner, "allowed")


def counted(guest, name):
    return status(guest)["counters"][name]


def test_a_shared_object_is_written_as_on_stock_and_the_site_is_reported_once(unprotected, guest):
    for each in (unprotected, guest):
        with new_events(each) if each is guest else ExitStack() as found:
            for value, name in enumerate(SHARED, 10):
                assert do(each, "write", lender(each)[name][0], value).status == 0
                assert lender(each)[name][1] == value
    assert summary(found) == [doubtful(INSIDE, "write", "lender")]
    assert found[0]["source"].startswith("do_write+")


@pytest.mark.parametrize("name", ["kept_scalar", "kept_object"])
def test_memory_that_is_never_handed_out_is_refused(unprotected, guest, name):
    assert do(unprotected, "write", lender(unprotected)[name][0], 77).status == 0
    assert lender(unprotected)[name][1] == 77
    address, before = lender(guest)[name]
    with new_events(guest) as found:
        assert do(guest, "write", address, 77).status == KILLED
        assert do(guest, "fill", address, 8).status == KILLED
    assert summary(found) == [("violation", INSIDE, "write", "lender", "killed")] * 2
    assert lender(guest)[name][1] == before


def test_a_store_that_runs_into_closed_memory_is_refused(guest):
    pieces = lender(guest)
    address, before = pieces["kept_scalar"]
    assert do(guest, "write", address - 4, FILLER).status == KILLED
    assert lender(guest)["kept_scalar"][1] == before


def test_a_core_object_is_written_through_a_pointer(guest):
    with new_events(guest) as found:
        for letter in "xy":
            assert do(guest, "rename", number=ord(letter)).status == 0
            assert guest.read("/proc/sys/kernel/domainname").startswith(letter)
    assert summary(found) == [doubtful(INSIDE, "write", "core")]
    assert found[0]["target"].startswith("init_uts_ns+")
    with refusing(guest):
        assert do(guest, "rename", number=ord("z")).status == KILLED
    assert guest.read("/proc/sys/kernel/domainname").startswith("y")


@pytest.mark.parametrize("name", SHARED[1:])
def test_a_hot_site_stops_faulting_until_a_policy_refuses_it(guest, name):
    address, _ = lender(guest)[name]
    before = counted(guest, "doubtful_accesses")
    assert do(guest, "write_often", address, OFTEN).status == 0
    assert lender(guest)[name][1] == OFTEN
    assert 0 < counted(guest, "doubtful_accesses") - before < 20
    assert counted(guest, "opened_data_pages") > 0
    assert do(guest, "write", lender(guest)["kept_object"][0], 1).status == KILLED
    with refusing(guest):
        assert counted(guest, "opened_data_pages") == 0
        assert do(guest, "write_often", address, 3).status == KILLED
    assert lender(guest)[name][1] == OFTEN


def test_a_page_with_a_closed_variable_is_never_opened(guest):
    pieces = lender(guest)
    (shared, _), (kept, before) = pieces["lent_scalar"], pieces["kept_scalar"]
    assert shared // PAGE_SIZE == kept // PAGE_SIZE
    assert do(guest, "write_often", shared, 100).status == 0
    assert do(guest, "write_often", kept, 100).status == KILLED
    assert [lender(guest)[name][1] for name in ("lent_scalar", "kept_scalar")] == [100, before]


def test_every_site_is_reported_and_none_pushes_a_violation_out(guest):
    def logged():
        return int(guest.run("dmesg | grep -c 'doubtful: .*do_write_from_many_sites' || true"))

    (shared, _), (kept, _) = (lender(guest)[name] for name in ("lent_scalar", "kept_scalar"))
    with new_events(guest) as found:
        assert do(guest, "write", kept, 1).status == KILLED
        do(guest, "write_from_many_sites", shared)
    assert found[0]["kind"] == "violation"
    assert len(found) - 1 == logged() < SITES / 2
    do(guest, "write_from_many_sites", shared)
    assert logged() == SITES


def test_an_opened_page_goes_back_to_the_kernel_with_no_trace(guest):
    for name in SHARED[1:]:
        do(guest, "write_often", lender(guest)[name][0], OFTEN)
    assert any(mapping.is_opened for mapping in observe(guest).mappings)
    load = (
        "modprobe"
        if "attached" in guest.run("kofferdam-ctl status | grep ' lender  '")
        else "kofferdam-ctl load"
    )
    option = "--software" * status(guest)["software"]
    guest.run(f"rmmod lender; {load} lender; kofferdam-ctl apply --gates-only")
    assert [m for m in observe(guest).mappings if m.is_opened or m.key] == []
    guest.run(f"kofferdam-ctl apply {option}; rmmod lender; {load} lender")


@pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
@pytest.mark.parametrize("context", ["task", "thread"])
def test_a_module_reads_its_own_text_under_any_policy(unprotected, guest, module, context):
    def read(each):
        return do(each, "read_own_text", context=context, module=module)

    # Rewriting changes the branch distances, so only an isolated module's first bytes are compared.
    size = 64 if module == OUTSIDE else 24
    wanted = read(unprotected).result % (1 << size)
    assert (read(guest).status, read(guest).result % (1 << size)) == (0, wanted)
    with refusing(guest):
        assert (read(guest).status, read(guest).result % (1 << size)) == (0, wanted)


@pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
@needs_keys
def test_an_agent_reads_code_and_cannot_write_it(unprotected, guest, module):
    wanted = do(unprotected, "sum", unprotected.symbol("int_sqrt"), SUMMED, module=module).result
    assert wanted
    address, before = guest.symbol("int_sqrt"), counted(guest, "doubtful_accesses")
    with new_events(guest) as found:
        assert do(guest, "sum", address, SUMMED, module=module) == (0, wanted)
        assert do(guest, "sum", address, OFTEN, module=module).status == 0
    assert summary(found) == [doubtful(INSIDE if module == INSIDE else "core", "read", "code")]
    assert counted(guest, "doubtful_accesses") - before < 20
    assert counted(guest, "opened_code_pages") > 0
    assert do(guest, "write", address, module=module).status == KILLED
    with refusing(guest):
        assert do(guest, "sum", address, SUMMED, module=module) == (KILLED, 0)
        # A thread cannot be killed, and must not go on with zeros.
        with new_events(guest) as found:
            assert do(guest, "sum", address, SUMMED, "thread", module) == (0, wanted)
        assert {(e["kind"], e["action"]) for e in found} == {("violation", "logged")}


@needs_keys
def test_a_refused_load_clears_only_its_own_bytes(guest):
    ones = (1 << 64) - 1
    with refusing(guest):
        for operation, cleared in (("low", 0xFF), ("high", 0xFF00), ("word", 0xFFFF)):
            outcome = do(guest, f"load_{operation}", guest.symbol("vfs_read"))
            assert outcome == (KILLED, ones ^ cleared)


@needs_keys
def test_a_refused_comparison_finds_no_match(guest):
    with refusing(guest):
        assert do(guest, "compare", guest.symbol("vfs_read"), 1) == (KILLED, 0)


def test_a_driver_cannot_write_an_entry_that_links_two_page_tables(unprotected, guest):
    assert [do(each, "write_root").status for each in (unprotected, guest)] == [0, KILLED]


def test_the_data_of_a_module_outside_is_not_closed_by_another_mapping(guest):
    spare = do(guest, "find_spare", module=OUTSIDE).result
    alias = do(guest, "map_again", spare, module=OUTSIDE).result
    assert do(guest, "write", alias, 7).status == 0
    assert do(guest, "sum", spare, 1, module=OUTSIDE).result == 7


@needs_keys
def test_a_driver_sets_its_own_page_table_entries(unprotected, guest):
    assert do(unprotected, "remap", number=42) == (0, 42)
    with new_events(guest) as found:
        assert do(guest, "remap", number=42) == (0, 42)
        assert do(guest, "protect", number=42) == (0, 42)
    assert set(summary(found)) == {doubtful(INSIDE, "write", "page tables")}
    with refusing(guest):
        assert do(guest, "remap", number=42) == (KILLED, 0)


@pytest.mark.parametrize(
    "operation", ["cmpxchg", "try_cmpxchg", "xchg", "set_bit", "dec", "sub", "put"]
)
def test_a_refused_atomic_operation_reports_failure(unprotected, guest, operation):
    def attempt(each, context):
        before = each.read(CORE_FILE)
        each.run(f"echo 1 >{CORE_FILE}")
        outcome = do(each, operation, each.symbol(CORE_VARIABLE), context=context)
        return outcome.result, each.run(f"cat {CORE_FILE}; echo {before} >{CORE_FILE}") != "1"

    assert attempt(unprotected, "task") == (1, True)
    assert attempt(guest, "task") == attempt(guest, "timer") == (0, False)


def test_a_refused_store_that_is_retried_for_ever_ends_its_task(guest):
    before = guest.read(CORE_FILE)
    with new_events(guest) as found:
        assert do(guest, "retry", guest.symbol(CORE_VARIABLE), context="thread") == (0, 0)
    assert "retried without end" in found[-1]["message"]
    assert guest.read(CORE_FILE) == before


def test_code_in_vmallocs_space_can_be_called_and_data_there_cannot(unprotected, guest):
    """Hyper-V's drivers call their hypercall page in this way."""
    for each in (unprotected, guest):
        code = do(each, "make_code", 0, 1, module=OUTSIDE).result
        assert do(each, "call", code, 41) == (0, 42)
    data = do(guest, "make_code", 0, 0, module=OUTSIDE).result
    with new_events(guest) as found:
        assert do(guest, "call", data, 41).status == KILLED
    assert summary(found) == [("violation", INSIDE, "call", "code", "killed")]


@pytest.mark.parametrize("operation", ["input", "input_singly", "input_by_core"])
@needs_keys
def test_port_input_is_judged_before_the_port_is_read(unprotected, guest, operation):
    """A CPU may lose input if an `ins` faults, though QEMU does not. So none may fault."""
    for each in (unprotected, guest):
        address, _ = lender(each)["lent_page"]
        do(each, "fill", address, 8)
        assert do(each, operation, address, 600).status == 0
        assert lender(each)["lent_page"][1].to_bytes(8, "little") == b"QEMU\0\0\0\0"
    address, value = lender(guest)["kept_object"]
    with new_events(guest) as found:
        assert do(guest, "input", address, 8).status == KILLED
        assert do(guest, "input_singly", address, 8).status == KILLED
    assert [event["count"] for event in found] == [1, 8]
    assert lender(guest)["kept_object"][1] == value


@pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
@needs_keys
def test_an_ins_with_no_rep_is_trapped_and_runs_once(stock, guest, module):
    elf = parse_elf(stock.fixture(module).read_bytes())
    function = next(symbol for symbol in elf.symbols if symbol.name == "do_input_singly")
    code = elf.sections[function.section].data[function.value :][: function.size]
    (offset,) = (op.ip for op in Decoder(64, code) if op.mnemonic == Mnemonic.INSB)
    row = guest.run(rf"grep ' do_input_singly\s*\[{module}\]' /proc/kallsyms")
    assert do(guest, "sum", int(row.split()[0], 16) + offset, 1, module=OUTSIDE).result == TRAP

    address, _ = lender(guest)["lent_page"]
    do(guest, "fill", address, 8)
    assert do(guest, "input_singly", address, 3, module=module) == (0, 3)
    assert lender(guest)["lent_page"][1].to_bytes(8, "little") == b"QEMZZZZZ"


@needs_keys
def test_no_ins_is_left_that_could_fault(kernel, unprotected, guest):
    def opcode(each):
        start = kernel.address("ioread8_rep")
        offset = kernel.read(start, kernel.end_of(start) - start).index(b"\xf3\x6c")
        return do(each, "sum", each.symbol("ioread8_rep") + offset + 1, 1, module=OUTSIDE).result

    assert (opcode(unprotected), opcode(guest)) == (INS, TRAP)


@pytest.mark.boots
def test_no_kprobe_hides_an_ins(stock, lending):
    elf = parse_elf(stock.fixture(INSIDE).read_bytes())
    function = next(symbol for symbol in elf.symbols if symbol.name == "do_input")
    code = elf.sections[function.section].data[function.value :][: function.size]
    offset = code.index(b"\xf3\x6c")
    after_ftrace_site = next(op.next_ip for op in Decoder(64, code) if op.is_call_near)
    assert after_ftrace_site + 5 <= offset

    def probe(at):
        guest.run(f"{TRACING}; echo p {INSIDE}:do_input+{at} >>kprobe_events; echo 1 >{PROBES}")

    def remove_probes():
        guest.run(f"{TRACING}; echo 0 >{PROBES}; echo >kprobe_events")

    def read_port():
        address, _ = lender(guest)["lent_page"]
        do(guest, "fill", address, 8)
        assert do(guest, "input", address, 600).status == 0
        return lender(guest)["lent_page"][1].to_bytes(8, "little")

    with boot_qemu(lending.kernel, lending.root([])) as guest:
        guest.run(f"modprobe {INSIDE}")
        probe(offset)
        refused = guest.attempt("kofferdam-ctl apply")
        assert refused.status == 1
        assert f"a kprobe is on port input at do_input+{offset:#x}" in refused.stderr
        remove_probes()

        probe(after_ftrace_site)
        lending.start(guest, Mode.ENFORCE, attach=True)
        start = int(guest.run("grep ' do_input\\s' /proc/kallsyms").split()[0], 16)
        assert do(guest, "sum", start + offset + 1, 1).result == TRAP
        probe(offset)
        assert read_port() == b"QEMU\0\0\0\0"
        remove_probes()
        assert read_port() == b"QEMU\0\0\0\0"

        # This probe's copy of the trap would outlive the handler.
        probe(offset - 4)
        refused = guest.attempt("kofferdam-ctl revert")
        assert (refused.status, "kprobe" in refused.stderr) == (1, True)
        assert read_port() == b"QEMU\0\0\0\0"
        remove_probes()
        guest.run("kofferdam-ctl revert")
        assert read_port() == b"QEMU\0\0\0\0"


@needs_keys
def test_an_ins_with_no_orc_is_trapped_and_data_is_left_alone(guest):
    with new_events(guest) as found:
        guest.run("insmod blob.ko")
    expected = {
        ("input", 1): TRAP,
        ("case", 1): TRAP,
        ("single", 0): TRAP,
        ("word", 1): TRAP + 1,
        ("long", 0): TRAP + 1,
        ("constant", 1): INS,
        ("immediate", 2): INS,
        ("operand", 2): INS,
        ("letter", 0): INS,
        ("pushed", 0): INS + 1,
        ("table", 1): INS + 1,
    }
    rows = map(str.split, guest.run("grep ' blob_' /proc/kallsyms").splitlines())
    symbols = {row[2]: int(row[0], 16) for row in rows}
    opcodes = {
        (name, at): do(guest, "sum", symbols[f"blob_{name}"] + at, 1, module=OUTSIDE).result
        for name, at in expected
    }
    assert guest.run("cat /sys/module/blob/parameters/signature; rmmod blob") == "QEMU"
    assert opcodes == expected
    assert [e["message"].partition("+")[0] for e in found] == [
        "what may be an ins is not trapped at blob_constant"
    ]


@pytest.mark.boots
def test_a_stray_invalid_opcode_is_not_taken_for_port_input(stock, lending):
    with booted(stock, lending, "rewritten") as guest:
        guest.run("insmod blob.ko")
        address = int(guest.run("grep ' blob_invalid' /proc/kallsyms").split()[0], 16)
        with pytest.raises(GuestDied):
            do(guest, "call", address, module=OUTSIDE)
        assert "invalid opcode" in guest.console()
        assert "RIP: 0010:blob_invalid+" in guest.console()


def test_a_refused_increment_does_not_report_a_first_reference(unprotected, guest):
    for each, result in ((unprotected, 1), (guest, 0)):
        before = each.run(f"cat {CORE_FILE}; echo 0 >{CORE_FILE}")
        assert do(each, "get", each.symbol(CORE_VARIABLE)).result == result
        each.run(f"echo {before} >{CORE_FILE}")


def beyond_guard(guest, start, step):
    """The first address on the far side of the guard page, from an object in that direction."""
    snapshot, at = observe(guest), start & -PAGE_SIZE
    while snapshot.mapping_at(at).key != Key.MONITOR:
        at += step
    return at + step


@pytest.mark.parametrize(
    ("operation", "context", "comes_to_its_end"),
    [
        ("overflow", "timer", True),
        ("overflow", "thread", True),
        ("underflow", "timer", True),
        ("overflow_in_pieces", "timer", True),
        ("overflow_with_irqs_off", "thread", False),
    ],
)
def test_an_overflow_stops_at_its_guard_page(
    unprotected, guest, operation, context, comes_to_its_end
):
    # Only single steps need interrupts to stay as they are.
    comes_to_its_end |= status(guest)["software"]
    step, past = -PAGE_SIZE if operation == "underflow" else PAGE_SIZE, 3 * PAGE_SIZE

    # On stock nothing stops the overflow, so it runs inside one large object.
    middle = do(unprotected, "allocate", number=16 * PAGE_SIZE).result + 8 * PAGE_SIZE
    assert do(unprotected, operation, middle, past, context) == (0, 1)
    assert do(unprotected, "count_pattern", middle + 2 * step, PAGE_SIZE).result == PAGE_SIZE // 8

    far = beyond_guard(guest, do(guest, "allocate", number=PAGE_SIZE).result, step)
    # The overflow starts at the very edge, so that it spares the pool's other objects.
    edge = far - step + (PAGE_SIZE - 8 if step < 0 else 0)
    with new_events(guest) as found:
        assert do(guest, operation, edge, PAGE_SIZE + past, context) == (0, comes_to_its_end)
    assert found[0]["target"].startswith("heap:guard page")
    assert ("cannot be single-stepped" in found[-1].get("message", "")) != comes_to_its_end
    assert do(guest, "count_pattern", min(far, far + 2 * step), past).result == 0


@pytest.mark.parametrize("context", ["timer", "thread"])
def test_a_loop_that_writes_one_word_in_each_page_stops_at_the_guard(unprotected, guest, context):
    inside = do(unprotected, "allocate", number=4 * PAGE_SIZE).result
    far = beyond_guard(guest, do(guest, "allocate", number=PAGE_SIZE).result, PAGE_SIZE)
    for each, start, landed in ((unprotected, inside, 3), (guest, far - PAGE_SIZE, 0)):
        assert do(each, "overflow_in_strides", start, 4 * PAGE_SIZE, context) == (0, 1)
        assert do(each, "count_pattern", start + PAGE_SIZE, 3 * PAGE_SIZE).result == landed


def test_a_task_that_writes_whole_pages_stops_at_the_guard(guest):
    far = beyond_guard(guest, do(guest, "allocate", number=PAGE_SIZE).result, PAGE_SIZE)
    assert do(guest, "overflow_in_pages", far - PAGE_SIZE, 4 * PAGE_SIZE).status == KILLED
    assert do(guest, "count_pattern", far, 3 * PAGE_SIZE).result == 0
