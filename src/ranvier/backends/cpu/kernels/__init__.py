"""The compiled code of the CPU backend. A kernel works on one column tile of one block of rows."""
