"""The call graph, and what is made of it: views, their profiles, and built-in compartments."""

import json

import pytest

from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree
from kofferdam.learn.audit import Training
from kofferdam.learn.views import busiest, view_flags, view_paragraphs
from kofferdam.pipeline.stages import Job
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.sgt.resolve.built_in import lift_groups
from kofferdam.sgt.views.classify import MonitorCalls, Trait, lay_out, resolve_views
from kofferdam.sgt.views.exposure import exposure
from kofferdam.support.errors import InputError

PROGRAM = "format = 1\n[program.web]\nuser = 33\n"


@pytest.fixture(scope="module")
def job(oldest):
    return Job(KernelFile(oldest.vmlinuz), {}, (), {})


@pytest.fixture(scope="module")
def layout(job):
    return lay_out(job.image.kernel, job.graph, MonitorCalls())


@pytest.fixture(scope="module")
def number(job):
    return lambda name: job.graph.at(job.image.kernel.address(name))


@pytest.fixture(scope="module")
def resolve(oldest, job, layout):
    tree = ModuleTree.scan(oldest.modules)

    def find(name):
        return tree.load(name).module if name in tree.paths else None

    return lambda text: resolve_views(
        job.image.kernel, layout, parse_policy(f"{PROGRAM}{text}".encode()).views, find
    )


def test_a_system_call_cannot_reach_the_others(layout, number):
    calls = {name: call for call, name in layout.call_names.items()}

    def reaches(call, function):
        return number(function) in layout.possible.common | layout.possible.own[calls[call]]

    assert all((reaches("read", "pipe_read"), reaches("setuid", "__sys_setuid")))
    assert not any(reaches("read", name) for name in ("__sys_setuid", "load_module", "do_mount"))


def test_an_indirect_call_leads_only_to_functions_of_its_type(layout, number):
    def may_call(caller, callee):
        targets = layout.edges.targets[number(caller)]
        return not targets.isdisjoint({number(callee), *layout.edges.labels[number(callee)]})

    # The second is through a static call, and the third through a paravirt slot of another type.
    assert may_call("__lookup_slow", "ext4_lookup")
    assert may_call("dput", "__cond_resched")
    assert may_call("___pte_free_tlb", "tlb_remove_page")
    assert not any(may_call("__lookup_slow", name) for name in ("pipe_read", "commit_creds"))


def test_helpers_that_only_pointers_lead_to_are_not_sensitive(layout, number):
    names = (
        "text_poke",
        "call_usermodehelper",
        "text_poke_memcpy",
        "call_usermodehelper_exec_async",
    )
    assert [name for name in names if layout.traits[number(name)] & Trait.SENSITIVE] == [*names[:2]]


def test_a_profile_of_another_build_gives_warnings(resolve, number):
    found = resolve("modules = ['vfat', 'gone']\nreached.FStat = ['vfs_fstat', 'renamed']")
    (program,) = found.programs
    assert (program.modules, list(program.reached.values())) == (
        ("fat", "vfat"),
        [{number("vfs_fstat")}],
    )
    assert [warning.rpartition(": ")[2] for warning in found.warnings] == ["renamed", "gone"]
    with pytest.raises(InputError, match=r"line 4: .*did you mean read\?"):
        resolve("reached.reaad = []")


def test_the_classes_add_up_and_unchecked_code_counts_as_open(resolve):
    profile = "reached.read = ['vfs_read']\n"
    tight, loose = (
        exposure(resolve(profile + t)) for t in ("", "[views]\nunchecked = ['do_mmap']")
    )
    sizes, other = (found["programs"]["web"]["calls"]["read"] for found in (tight, loose))
    assert sizes["reached"] + sizes["possible"] + sizes["unreachable"] == tight["instructions"]
    assert min(sizes.values()) > 0
    assert other["unhardened"] - sizes["unhardened"] == loose["unchecked"] > 0


def test_no_function_with_a_power_is_left_unchecked():
    assert busiest({"commit_creds": 500, "often": 499, "seldom": 1}) == ["often"]


@pytest.mark.parametrize("tight", [False, True])
def test_a_profile_adds_to_the_policy(tight):
    rules = parse_policy(f"{PROGRAM}modules = ['a']\nreached.read = ['old']".encode()).views
    seen = {
        "modules": ["b"],
        "reached": {"read": ['n"ew'], "setuid": ["commit_creds"], "500": ["f"]},
    }
    line = {"format": 1, "kind": "profile", "whole": True, "calls": {"f": 9}}
    training = Training({}, ["web"])
    training.read(json.dumps(line | {"programs": {"web": seen}}).encode())
    paragraphs = map("\n".join, view_paragraphs(rules, training, tight=tight))
    learned = parse_policy("\n".join(["format = 1", *paragraphs]).encode()).views
    (program,) = learned.programs
    reached = {call.text: [name.text for name in names] for call, names in program.reached}
    assert reached == {"read": ['n"ew', "old"], "setuid": ["commit_creds"]}
    assert (program.user, [name.text for name in program.modules]) == (33, ["a", "b"])
    assert [name.text for name in learned.unchecked] == ([] if tight else ["f"])
    assert ["setuid" in flag.message for flag in view_flags(rules, training)] == [True]
    with pytest.raises(InputError, match="has no program other"):
        training.read(json.dumps(line | {"programs": {"other": {}}}).encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("functions = ['ipv6_rvc']", "did you mean ipv6_rcv"),
        ("functions = ['mutex_lock']", "runs for the monitor"),
        ("functions = ['ipv6_rcv']\nobjects = ['linux_banner']", "no writable variable"),
        ("functions = ['ipv6_rcv']\n[compartment.b]\nfunctions = ['ipv6_*']", "in compartment a"),
    ],
)
def test_built_in_code_that_cannot_be_confined(job, text, cause):
    groups = parse_policy(f"format = 1\n[compartment.a]\n{text}".encode()).built_in
    with pytest.raises(InputError, match=cause):
        list(lift_groups(job.providers.core, job.graph, groups, {"mutex_lock"}))
