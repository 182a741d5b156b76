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
      - series: execfs_up{instance="down"}
        values: 1 0x30
    promql_expr_test:
      - expr: count by (alertname, instance) (count_over_time(ALERTS{alertstate="firing"}[30m]))
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ExecfsDriverKeepsFailing", instance="never-installed"}', value: 1}
          - {labels: '{alertname="ExecfsDriverCannotRun", instance="refused-once"}', value: 1}
          - {labels: '{alertname="ExecfsDown", instance="down"}', value: 1}
