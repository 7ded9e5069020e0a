"""Other names that kernels give to one thing. The first that an image has is the one meant.

The project uses the name on the left. A function is listed only if a call that suits that name
suits it too, or if the monitor asks how many arguments it takes.
"""

from __future__ import annotations

SYMBOLS = {
    "_printk": ("printk",),
    "__alloc_frozen_pages": ("__alloc_frozen_pages_noprof",),
    "__alloc_pages": ("__alloc_pages_noprof", "__alloc_pages_nodemask"),
    "__cond_resched": ("_cond_resched",),
    "__get_free_pages": ("get_free_pages_noprof",),
    # A real-time kernel's mutex is an rt_mutex_base and nothing more.
    "__mutex_init": ("mutex_init_generic", "mutex_rt_init_generic", "rt_mutex_base_init"),
    "__vmalloc_node": ("__vmalloc_node_noprof",),
    "__vmalloc_node_range": ("__vmalloc_node_range_noprof",),
    "alloc_frozen_pages": ("alloc_frozen_pages_noprof",),
    "alloc_pages": ("alloc_pages_noprof", "alloc_pages_current"),
    "arch_rethook_trampoline": ("__kretprobe_trampoline", "kretprobe_trampoline"),
    "bringup_idt_table": ("__pi_bringup_idt_table",),
    "ct_irq_enter": ("rcu_irq_enter",),
    "ct_irq_exit": ("rcu_irq_exit",),
    "free_unref_page": ("__free_frozen_pages", "free_frozen_pages"),
    "get_zeroed_page": ("get_zeroed_page_noprof",),
    "kmalloc_large_node": ("__kmalloc_large_node_noprof",),
    "kmem_cache_alloc": ("kmem_cache_alloc_noprof",),
    "kmem_cache_alloc_bulk": ("kmem_cache_alloc_bulk_noprof",),
    "kmem_cache_alloc_node": ("kmem_cache_alloc_node_noprof",),
    "kmemdup": ("kmemdup_noprof",),
    "rewind_stack_and_make_dead": ("rewind_stack_do_exit",),
    "text_poke_bp": ("smp_text_poke_single",),
    "text_poke_sync": ("smp_text_poke_sync_each_cpu",),
    "vzalloc": ("vzalloc_noprof",),
    "x86_verw_sel": ("mds_verw_sel",),
}

MEMBERS = {
    ("page", "compound_head"): ("page", "compound_info"),
    ("ptdesc", "pmd_huge_pte"): ("page", "pmd_huge_pte"),
    ("slab", "slab_cache"): ("page", "slab_cache"),
    ("task_struct", "__state"): ("task_struct", "state"),
}
