rule_files: [../dashboards/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'mmtlab_sweep_active{sweep="healthy"}', values: 1x90}
      - {series: 'mmtlab_sweep_finished{sweep="healthy"}', values: 0x90}
      - {series: 'mmtlab_sweep_stage{sweep="healthy", stage="training"}', values: 1x90}
      - {series: 'mmtlab_epochs_total{sweep="healthy"}', values: 0+1x90}
      - {series: 'mmtlab_runs{sweep="healthy", state="crashed"}', values: 1x90}
      - {series: 'mmtlab_tracking_away{sweep="healthy"}', values: 0x85 1x4}
      - {series: 'mmtlab_sweep_active{sweep="done"}', values: 0x90}
      - {series: 'mmtlab_sweep_finished{sweep="done"}', values: 1x90}
      - {series: 'mmtlab_epochs_total{sweep="done"}', values: 9x90}
      - {series: 'mmtlab_retraining_outcome{sweep="done", outcome="failed"}', values: 0x90}
      - {series: 'mmtlab_retraining_timestamp_seconds{sweep="done"}', values: 0x90}
      - {series: 'mmtlab_sweep_active{sweep="dead"}', values: 0x90}
      - {series: 'mmtlab_sweep_finished{sweep="dead"}', values: 0x90}
      - {series: 'mmtlab_retraining_outcome{sweep="dead", outcome="failed"}', values: 1x90}
      - {series: 'mmtlab_retraining_timestamp_seconds{sweep="dead"}', values: -200000x90}
      - {series: 'mmtlab_sweep_active{sweep="stuck"}', values: 1x90}
      - {series: 'mmtlab_sweep_stage{sweep="stuck", stage="training"}', values: 1x90}
      - {series: 'mmtlab_epochs_total{sweep="stuck"}', values: 9x90}
      - {series: 'mmtlab_runs{sweep="stuck", state="crashed"}', values: 0x80 1x9}
      - {series: 'mmtlab_tracking_away{sweep="stuck"}', values: 1x90}
      - {series: 'mmtlab_retraining_outcome{sweep="stuck", outcome="refused"}', values: 1x90}
      - {series: 'mmtlab_storage_up{sweep="stuck"}', values: 0x90}
    promql_expr_test:
      - expr: count by (alertname, sweep) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="SweepStopped", sweep="dead"}', value: 1}
          - {labels: '{alertname="RetrainingFailed", sweep="dead"}', value: 1}
          - {labels: '{alertname="RetrainingOverdue", sweep="dead"}', value: 1}
          - {labels: '{alertname="SweepStalled", sweep="stuck"}', value: 1}
          - {labels: '{alertname="RunsCrashing", sweep="stuck"}', value: 1}
          - {labels: '{alertname="TrackingAway", sweep="stuck"}', value: 1}
          - {labels: '{alertname="RetrainingRefused", sweep="stuck"}', value: 1}
          - {labels: '{alertname="MetricsMissing", sweep="stuck"}', value: 1}
