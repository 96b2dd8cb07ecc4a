"""End-to-end cases, one topic to a file. Each function under `@case` is one."""
