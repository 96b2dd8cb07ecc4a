"""Words to put before a command, to run it on a host that lacks something."""

AS_USER = ("setpriv", "--reuid=user", "--regid=user", "--clear-groups")

WITHOUT_BTF = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /sys/kernel/btf && exec "$@"', "-")

WITHOUT_BPF = ("setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin")
