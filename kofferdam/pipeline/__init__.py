"""Run the lifter, the SGT builder and the rewriter in order, through the cache."""
