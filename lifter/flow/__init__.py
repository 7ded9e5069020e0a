"""The control-flow graph, the dataflow driver, and the general analyses that rest on them."""
