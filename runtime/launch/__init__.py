"""From a call's arguments and options to a running kernel, by the general path or the fast one."""
