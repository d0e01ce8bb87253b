"""Attention on arrays: masks, a file for each kernel, and the choice of one."""
