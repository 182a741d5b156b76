#!/bin/bash
# From a pod with a cgroup namespace, on a host with only cgroup v2, execfs acts on the host.

pod=/sys/fs/cgroup/kubepods.slice/kubepods-pod$(printf %032d 1).slice/cri-containerd-$(printf %064d 1).scope
mkdir -p "$pod" /host
# in_pod SCRIPT: in a container with the host's PID namespace, its own /run, and the host at /host.
in_pod() (
    echo 0 >"$pod/cgroup.procs"
    unshare --mount --cgroup sh -ec "mount --rbind / /host; mount -t tmpfs none /run
        umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; $1"
)
findings() { "$@" | grep -o '"findings":\[.*\],"host"'; }

expect "the host has only cgroup v2" says cgroup2fs stat -fc %T /sys/fs/cgroup
expect "the pod cannot see the name of its cgroup" says '^0::/$' in_pod "cat /proc/self/cgroup"

cp /usr/local/bin/{consumer,kube-controller-manager}
systemd-run --quiet --unit=manager --uid=65534 --gid=65534 \
    /usr/local/bin/kube-controller-manager "--flex-volume-plugin-dir=$PLUGINS"
expect "the host's doctor names the consumer's unit" eventually says "restart manager.service" execfs doctor
on_host=$(findings execfs doctor --json)
expect "so does the pod's" test "$(findings in_pod "execfs doctor --json")" = "${on_host:?}"
expect "also under chroot" test "$(findings in_pod "chroot /host execfs doctor --json")" = "$on_host"
expect "an unprivileged pod is refused" says "profile=sysadmin" \
    in_pod "setpriv --bounding-set=-sys_admin,-sys_ptrace execfs doctor"

expect "install from the pod" in_pod "execfs install $PLUGINS"
expect "the grant holds on the host" as 65534 "$DRIVER init"
expect "the pod sees the mount" says ": serving" in_pod "execfs status"
expect "--here stays in the pod" says "daemon is not running" in_pod "execfs status --here"
expect "so does a command in new namespaces on the host" says "daemon is not running" \
    unshare --mount --cgroup sh -c "mount -t tmpfs none /run; execfs status $PLUGINS"
expect "uninstall under chroot" in_pod "chroot /host execfs uninstall --force"
expect "it has uncovered the host's directory" not grep fuse.execfs /proc/mounts

systemctl stop manager
rmdir "$pod"
