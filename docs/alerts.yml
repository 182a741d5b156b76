# Example Prometheus rules for the metrics of `execfs doctor` and `execfs status`: see monitoring.md.
groups:
  - name: execfs
    rules:
      # These two need no mount. An installer may leave a plugin missing for a moment.
      - alert: ExecfsDoctorFault
        expr: execfs_doctor_findings{severity="fault"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "doctor finds the fault {{ $labels.cause }} ({{ $labels.kind }}). Run `execfs doctor` on the host."

      - alert: ExecfsDoctorFailing
        expr: execfs_doctor_success == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: doctor cannot examine the host, so a fault would go unreported. Run `execfs doctor` there.

      # execfs_up is also 0 on a host that is meant to have no mount. Such a host has no execfs_mount_state.
      - alert: ExecfsDown
        expr: execfs_up == 0 and ignoring (mount, state) execfs_mount_state
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An execfs mount is dead, stalled or gone. Run `execfs status` on the host.

      - alert: ExecfsConsumerDetached
        expr: execfs_consumers{hold!="attached"} > 0 or execfs_stale_watches > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A consumer does not have the live mount, or does not watch it. Run `execfs doctor` on the host.

      # A probe that fails when the controller manager starts is never repeated, so one is enough.
      # Left out are the causes that an install in progress gives.
      # `increase` misses a failure before the first scrape, so a series that is new counts too, and
      # so does one that a new daemon has counted up to its old value.
      - alert: ExecfsDriverCannotRun
        expr: >-
          execfs_exec_causes_total{
            cause!~"ok|unknown|missing-file|missing-directory|busy|not-executable|bad-format|truncated"
          } and (
            increase(execfs_exec_causes_total[30m]) > 0
            or (execfs_exec_causes_total > 0 unless execfs_exec_causes_total offset 30m)
            or (execfs_exec_causes_total > 0 and ignoring (cause) changes(execfs_start_time_seconds[30m]) > 0)
          )
        labels: {severity: warning}
        annotations:
          summary: A driver could not run. Run `execfs log --summary` on the host.

      # One burst of failures stays in the window for 5 minutes, which is less than `for`.
      - alert: ExecfsDriverKeepsFailing
        expr: increase(execfs_exec_causes_total{cause!~"ok|unknown"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Execs have been failing for ten minutes. Run `execfs log --summary` on the host.

      # A driver that hangs in `init` blocks every pod with a volume.
      - alert: ExecfsPluginHung
        expr: execfs_hung_calls > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A call of a plugin does not end. Run `execfs doctor` on the host.

      # The kubelet retries a failing call about every two minutes at the slowest.
      - alert: ExecfsCallsFailing
        expr: increase(execfs_failed_exits_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Plugins have been starting and then failing for ten minutes. Run `execfs doctor` on the host.

      - alert: ExecfsRestarting
        expr: increase(execfs_takeovers_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The daemon keeps being replaced. Run `journalctl -u 'execfs@*'` on the host.

      - alert: ExecfsNoTakeover
        expr: execfs_no_takeover == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A restart or a crash would drop the mount. Run `execfs doctor` on the host.

      - alert: ExecfsUpgradeUnfinished
        expr: execfs_binary_replaced == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The binary was replaced, and the old daemon still serves. Run `execfs install` on the host.

      - alert: ExecfsPolicyNotLoaded
        expr: execfs_config_valid == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The policy on disk is not the one in force. Run `execfs check` on it.

      - alert: ExecfsLogIncomplete
        expr: increase(execfs_lost_records_total[15m]) > 0 or execfs_log_writable == 0
        labels: {severity: warning}
        annotations:
          summary: The exec log is losing records. Run `execfs status` on the host.

      - alert: ExecfsMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~"(.*/)?execfs.prom"} > 300
        labels: {severity: warning}
        annotations:
          summary: The metrics are out of date. Run `systemctl status execfs-metrics` on the host.
