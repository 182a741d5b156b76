# Runs `execfs doctor` on every node. It mounts nothing, and changes nothing on the node.
#
#   kubectl -n kube-system get pods -l app.kubernetes.io/name=execfs-doctor -o wide
#
# A pod that is not ready is on a node with a fault. Its Event has the cause, and its log the report.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: execfs-doctor
  namespace: kube-system
  labels:
    app.kubernetes.io/name: execfs-doctor
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: execfs-doctor
  updateStrategy:
    rollingUpdate:
      # The pod on a broken node never becomes ready, so an update must not wait for any pod.
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: execfs-doctor
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      # It has to start on control-plane nodes, and on nodes that are not ready or are full.
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      # It then starts without any CNI plugin. It opens no port.
      hostNetwork: true
      # doctor finds the consumers among the host's processes, and reaches the host through PID 1.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      containers:
        - name: doctor
          image: execfs
          imagePullPolicy: IfNotPresent
          command: [execfs]
          args:
            - doctor
            - --watch
            - --interval=30
            # For node_exporter, name a file in its --collector.textfile.directory on the host.
            # - --textfile=/var/lib/prometheus/node-exporter/execfs.prom
          readinessProbe:
            exec:
              command: [execfs, doctor, --brief]
            periodSeconds: 30
            # A stalled mount or a frozen runtime costs doctor some seconds.
            timeoutSeconds: 25
            # An installer may leave a plugin missing for a moment.
            failureThreshold: 2
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 128Mi
          # Less than `privileged`, with no device and no module loading. But whoever can run a
          # command in this pod can still act as root on the host.
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                # Enter the host's namespaces.
                - SYS_ADMIN
                - SYS_CHROOT
                # See each consumer's root, mounts and environment in /proc.
                - SYS_PTRACE
                # Read plugins and logs of any owner, and write to node_exporter's directory.
                - DAC_OVERRIDE
                # Read a consumer's configuration as that consumer, in a child that may have to be killed.
                - SETUID
                - SETGID
                - KILL
                # Tell whether a plugin of any owner is still being written.
                - LEASE
            seccompProfile:
              type: RuntimeDefault
            # The runtime's own AppArmor profile and SELinux type forbid looking at the host's processes.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
