# For `promtool test rules`. Each host has one story; a sample is a minute.
rule_files: [../../docs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: execfs_exec_causes_total{instance="installing", cause="missing-file"}
        values: 0 0 40 55x30
      - series: execfs_exec_causes_total{instance="never-installed", cause="missing-file"}
        values: 0+10x30
      - series: execfs_exec_causes_total{instance="refused-once", cause="no-permission"}
        values: 0 0 1x30
      - series: execfs_up{instance="restarted"}
        values: 1 0 1x30
      - series: execfs_mount_state{instance="restarted", mount="/a", state="serving"}
        values: 1 0 1x30
      - series: execfs_up{instance="down"}
        values: 1 0x30
      - series: execfs_mount_state{instance="down", mount="/a", state="unmounted"}
        values: 0 1x30
      - series: execfs_up{instance="has-no-mount"}
        values: 0x30
      - series: execfs_doctor_success{instance="has-no-mount"}
        values: 1x30
      - series: execfs_doctor_findings{instance="broken", severity="fault", cause="missing-plugin", kind="cni"}
        values: _ _ 1x30
      - series: execfs_doctor_findings{instance="installing", severity="fault", cause="missing-plugin", kind="cni"}
        values: _ 1 1 stale
      - series: execfs_doctor_findings{instance="warned", severity="warning", cause="no-unit", kind="cni"}
        values: 1x30
      - series: execfs_doctor_success{instance="blind"}
        values: 1 0x30
      - series: execfs_doctor_success{instance="slow-once"}
        values: 1 0 1x30
      - series: execfs_hung_calls{instance="hung"}
        values: 0 0 1x30
      - series: execfs_hung_calls{instance="slow-once"}
        values: 0 1 0x30
      - series: execfs_failed_exits_total{instance="failing-with-back-off"}
        values: 0 7 8 8 9 9 10 10 11 11 12 12 13 13 14 14 15x20
      - series: execfs_failed_exits_total{instance="failed-for-a-minute"}
        values: 0 7 8x30
    promql_expr_test:
      - expr: count by (alertname, instance) (count_over_time(ALERTS{alertstate="firing"}[30m]))
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ExecfsDriverKeepsFailing", instance="never-installed"}', value: 1}
          - {labels: '{alertname="ExecfsDriverCannotRun", instance="refused-once"}', value: 1}
          - {labels: '{alertname="ExecfsDown", instance="down"}', value: 1}
          - {labels: '{alertname="ExecfsPluginHung", instance="hung"}', value: 1}
          - {labels: '{alertname="ExecfsCallsFailing", instance="failing-with-back-off"}', value: 1}
          - {labels: '{alertname="ExecfsDoctorFault", instance="broken"}', value: 1}
          - {labels: '{alertname="ExecfsDoctorFailing", instance="blind"}', value: 1}
    alert_rule_test:
      - alertname: ExecfsDoctorFault
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: broken, severity: warning, cause: missing-plugin, kind: cni}
            exp_annotations:
              summary: doctor finds the fault missing-plugin (cni). Run `execfs doctor` on the host.
  - interval: 1m
    input_series:
      - series: execfs_exec_causes_total{instance="before-the-first-scrape", cause="no-permission"}
        values: _x50 1x20
      - series: execfs_exec_causes_total{instance="new-and-healthy", cause="no-permission"}
        values: _x50 0x20
      - series: execfs_exec_causes_total{instance="long-ago", cause="no-permission"}
        values: 1x70
      - series: execfs_start_time_seconds{instance="long-ago"}
        values: 0x70
      - series: execfs_exec_causes_total{instance="again-after-a-reboot", cause="no-permission"}
        values: 1x50 _ _ 1x20
      - series: execfs_start_time_seconds{instance="again-after-a-reboot"}
        values: 0x50 _ _ 3100x20
      - series: execfs_stale_watches{instance="stale-watch"}
        values: 1x70
      - series: execfs_binary_replaced{instance="never-restarted"}
        values: 1x70
      - series: execfs_binary_replaced{instance="upgrading"}
        values: 0x55 1x15
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ExecfsDriverCannotRun", instance="before-the-first-scrape"}', value: 1}
          - {labels: '{alertname="ExecfsDriverCannotRun", instance="again-after-a-reboot"}', value: 1}
          - {labels: '{alertname="ExecfsConsumerDetached", instance="stale-watch"}', value: 1}
          - {labels: '{alertname="ExecfsUpgradeUnfinished", instance="never-restarted"}', value: 1}
