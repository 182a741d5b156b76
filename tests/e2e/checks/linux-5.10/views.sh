#!/bin/bash
# Five callers ask about the same files at once, through restarts of the daemon, and each gets only
# its own answers. This is views::racing_callers_get_no_wrong_answer, in a form that suits emulation.

install -D -m 550 /bin/true "$PLUGINS/open/0550"
install -D -m 700 -g 77 /bin/true "$PLUGINS/open/0700"
install -D -m 700 /bin/true "$PLUGINS/closed/0700"
install -m 644 /dev/null "$PLUGINS/closed/token"
mkfifo -m 666 "$PLUGINS/closed/fifo"
install -d -m 700 -g 77 "$PLUGINS/closed"
printf '%s\n' '[[grant]]' 'users = [65534]' 'paths = ["*/*"]' 'units = ["granted.service"]' >/tmp/policy.toml
mkdir -p "/etc/systemd/system/$UNIT.d"
printf '%s\n' '[Service]' 'TimeoutSec=600' 'WatchdogSec=0' >"/etc/systemd/system/$UNIT.d/slow.conf"
expect "install" execfs install "$PLUGINS" --config /tmp/policy.toml

# race_as UNIT UID ROLE
race_as() {
    local cgroup=/sys/fs/cgroup/race.slice/$1.service
    mkdir -p "$cgroup" && echo 0 >"$cgroup/cgroup.procs"
    expect "$1 gets no wrong answer" as "$2" "/usr/local/bin/race $3 $PLUGINS 20000"
}
race_as granted 65534 granted &
race_as another-unit 65534 refused &
race_as stranger 1000 refused &
race_as group-member 77 refused &
race_as root 0 root &
while [[ $(jobs -pr) ]]; do
    expect "a reload" execfs reload "$PLUGINS"
    expect "a restart" systemctl restart "$UNIT"
    # Spreads them over the race.
    sleep 15
done
wait
