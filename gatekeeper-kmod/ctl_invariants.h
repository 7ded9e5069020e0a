/* SPDX-License-Identifier: MIT */
/* The rows of the table in ctl_claims.c. kofferdam/report.py reads them too. */
/* clang-format off */
{ "I1", "data integrity", PROVIDED | NEEDS_KEYS | ATTACHED | UNCONFINED,
  "static data and private heaps are closed but for grants, such as init_task and init_net, inodes and lent objects; below the strict level the general heap and stacks are open, and the core may write everything" },
{ "I1.1", "page tables", 0, "page tables have no key of their own" },
{ "I2", "execute-only code", PROVIDED | NEEDS_KEYS | TRUSTED | ATTACHED,
  "code has its key, but listed kernel functions read and patch it, and I1.1 is off" },
{ "I3", "gates", PROVIDED | RULES | ATTACHED | UNCONFINED,
  "crossings are gated, but arguments are checked only where the policy has a check, and return addresses are open below the strict level, or through a callee in the core" },
{ "I4", "privileged instructions", PROVIDED | NEEDS_KEYS | TRUSTED | ATTACHED,
  "they are removed or guarded, but for the sequences listed; below the strict level a hijacked module can still run a whole gate" },
{ "I5", "credentials", 0, "credentials and security state have no key of their own" },
{ "I6", "aliases", PROVIDED | NEEDS_KEYS,
  "the direct map has the keys; later mappings and DMA do not" },
{ "I7", "system call views", 0, "programs are not confined" },
{ "I8", "stock behaviour", PROVIDED,
  "a revert leaves the taint flags, and large pages split" },
