"""Which entries can be made to return -EIO, with no caller left waiting or misled.

An entry qualifies only if its code shows that it can return an error already, since only then
are its callers ready for one. The rest go on running in a quarantine, confined as before.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from kofferdam.lifter import tables, x86
from kofferdam.lifter.modules.crossings import Entry, Lifted, Way, module_btf
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.modules.returns import Results, Shows, Spot, results_of
from kofferdam.lifter.modules.signatures import Returns, Signature, signatures

# A function that is passed one of these structures must unlock, complete, free or write it, even
# when it fails.
HANDED_OVER = frozenset(
    {
        *("folio", "page", "buffer_head", "readahead_control", "writeback_control"),
        *("bio", "request", "blk_mq_queue_data", "io_comp_batch", "scsi_cmnd", "ata_queued_cmd"),
        *("sk_buff", "napi_struct", "xdp_buff", "xdp_frame", "urb", "usb_request", "completion"),
        *("crypto_async_request", "spi_message", "mmc_request", "vb2_buffer", "rpc_task"),
        # An error stops the chain for all that follow, or is a bug when a device goes away.
        *("notifier_block", "netdev_bpf"),
    }
)
# If a function also takes one of these, its sk_buff is a request that the caller answers and frees.
NETLINK = frozenset({"nlmsghdr", "netlink_callback", "genl_info", "nfnl_info"})
# Callers of functions with such names go on after an error, as if the work had been done.
UNDOES = re.compile(
    r"""(^|_)(
      release|close|stop|remove|destroy|free|put|exit|fini|uninit|cleanup|teardown|shutdown|kill
    | un(register|bind|lock|map|prepare|load)|de(register|tach|activate|init)|disconnect|disable
    | abort|cancel|done|complete|end|down|dead|offline|resume|restore|thaw|unfreeze
    )($|[_.])""",
    re.VERBOSE,
)
# Without BTF, a call of one of these shows that a function was passed a HANDED_OVER object.
FINISHES = re.compile(
    r"""
      folio_unlock | unlock_(page|buffer) | (folio_end|end_page)_\w+ | \w+_write_end
    | (mpage|iomap|block)_(read|write)\w* | bio_endio | submit_bio\w* | blk_mq_(end|complete)_\w+
    | scsi_done\w* | \w*(free|consume)_skb\w* | sk_skb_reason_drop | napi_complete_done
    | netif_(rx|receive_skb) | __dev_queue_xmit | usb_hcd_giveback_urb
    """,
    re.VERBOSE,
)


def _is_handed_something(signature: Signature) -> bool:
    handed = signature.holds & HANDED_OVER
    return bool(handed - {"sk_buff"} if signature.sees & NETLINK else handed)


def _fails_by_type(results: Results, function: Spot, signature: Signature) -> bool:
    if _is_handed_something(signature):
        return False
    if signature.returns is Returns.POINTER:
        return results.can_return_error_pointer(function)
    return signature.returns is Returns.SIGNED and results.can_return_errno(function)


def _fails_by_code(results: Results, function: Spot) -> bool:
    """Judge a function without BTF. Only its own errno counts: a void one may leave a callee's."""
    outline = results.outline(function)
    if Shows.ERRNO not in outline.shows:
        return False
    own = (results.outline(c).callees for c in outline.callees if c.module == function.module)
    return not any(FINISHES.fullmatch(results.name(c)) for c in outline.callees.union(*own))


def failing_entries(providers: Providers, lifted: Lifted) -> Iterator[int]:
    """The indexes in `lifted.entries` of the entries that can be made to fail."""
    kernel, module = providers.kernel, lifted.module
    results, btf = results_of(providers), module_btf(kernel, module)
    sites = set(tables.code_places(kernel, module, tables.FTRACE_SITES))

    def can_fail(entry: Entry) -> bool:
        name, place, _ = entry.function
        hooked = not sites.isdisjoint((place, place.plus(len(x86.ENDBR64))))
        if not hooked or entry.ways & {Way.INIT, Way.EXIT} or UNDOES.search(name):
            return False
        function = results.spot(module, place)
        if found := btf and signatures(btf, name):
            return all(_fails_by_type(results, function, signature) for signature in found)
        return _fails_by_code(results, function)

    return (index for index, entry in enumerate(lifted.entries) if can_fail(entry))
