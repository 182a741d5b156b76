#!/bin/bash
# Five callers ask about the same files at once, through restarts of the daemon, and each gets only
# its own answers. This is views::racing_callers_get_no_wrong_answer, in a form that suits emulation.

install -D -m 550 /bin/true "$PLUGINS/open/0550"
install -D -m 700 -g 77 /bin/true "$PLUGINS/open/0700"
install -D -m 700 /bin/true "$PLUGINS/closed/0700"
install -m 644 /dev/null "$PLUGINS/closed/token"
mkfifo -m 666 "$PLUGINS/closed/fifo"
install -d -m 700 -g 77 "$PLUGINS/closed"
printf '%s\n' '[[grant]]' 'users = [65534]' 'paths = ["*/*"]' 'pods = ["kube-system/manager"]' >/tmp/policy.toml
mkdir -p "/etc/systemd/system/$UNIT.d"
printf '%s\n' '[Service]' 'TimeoutSec=600' 'WatchdogSec=0' >"/etc/systemd/system/$UNIT.d/slow.conf"
expect "install" execfs install "$PLUGINS" --config /tmp/policy.toml

# pod NUMBER NAMESPACE: records a container of the pod NAMESPACE/manager, and prints its cgroup.
pod() {
    local id key=io.kubernetes.cri.sandbox
    id=$(printf %064d "$1")
    printf '{"annotations": {"%s": "%s", "%s": "manager"}}' "$key-namespace" "$2" "$key-name" |
        install -D -m 644 /dev/stdin "/run/containerd/io.containerd.runtime.v2.task/k8s.io/$id/config.json"
    echo "kubepods.slice/kubepods-pod$(printf %032d "$1").slice/cri-containerd-$id.scope"
}

# race_as WHO CGROUP UID ROLE
race_as() {
    mkdir -p "/sys/fs/cgroup/$2" && echo 0 >"/sys/fs/cgroup/$2/cgroup.procs"
    expect "$1 gets no wrong answer" as "$3" "/usr/local/bin/race $4 $PLUGINS 20000"
}
race_as "the granted pod" "$(pod 11 kube-system)" 65534 granted &
race_as "another pod" "$(pod 12 default)" 65534 refused &
race_as "a stranger" race.scope 1000 refused &
race_as "a member of the group" race.scope 77 refused &
race_as root race.scope 0 root &
while [[ $(jobs -pr) ]]; do
    expect "a reload" execfs reload "$PLUGINS"
    expect "a restart" systemctl restart "$UNIT"
    # Spreads them over the race.
    sleep 15
done
wait
