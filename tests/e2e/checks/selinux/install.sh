#!/bin/bash
# What `install` refuses, and what it warns of.

expect "an unknown context is refused" says "has no context" \
    execfs install "$PLUGINS" --context system_u:object_r:no_such_t:s0

chcon -t download_t /usr/local/bin/execfs
expect "a binary that systemd may not run is explained" says "chcon -t bin_t" execfs install "$PLUGINS"
chcon -t bin_t /usr/local/bin/execfs
expect "neither changed anything" not test -e /etc/execfs

cp /usr/local/bin/{consumer,kube-controller-manager}
for domain in pod_t no_fuse_t; do
    setpriv --selinux-label "unconfined_u:unconfined_r:$domain:s0" \
        kube-controller-manager "--flex-volume-plugin-dir=$PLUGINS" >/dev/null 2>&1 &
    eventually grep "$domain" "/proc/$!/attr/current"
    execfs install "$PLUGINS" --dry-run >"/tmp/$domain" 2>&1
    execfs install "$PLUGINS" --dry-run --context system_u:object_r:runnable_t:s0 >/tmp/with-context 2>&1
    kill $!
    wait
done
expect "a consumer that may use FUSE gets no warning" not says "shuts" cat /tmp/pod_t
expect "one that may not is named" says "shuts kube-controller-manager .*no_fuse_t" cat /tmp/no_fuse_t
expect "but not with a context that it may use" not says "shuts" cat /tmp/with-context

cp /usr/local/bin/{consumer,kubelet}
mkdir -p /opt/providers
setpriv --selinux-label unconfined_u:unconfined_r:no_fuse_t:s0 \
    kubelet --image-credential-provider-bin-dir=/opt/providers >/dev/null 2>&1 &
eventually grep no_fuse_t "/proc/$!/attr/current"
expect "so is the consumer of another kind of plugin" says "shuts kubelet .*no_fuse_t" \
    execfs install /opt/providers --kind credential-provider --dry-run
kill $!
wait

expect "install with that context" execfs install "$PLUGINS" --context system_u:object_r:runnable_t:s0
expect "it runs the driver" confined no_fuse_t 65534 "$DRIVER init"
