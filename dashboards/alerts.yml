groups:
  - name: mmtlab
    rules:
      - alert: MetricsMissing
        expr: up{job="mmtlab"} == 0 or mmtlab_storage_up == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The exporter or its storage is unavailable."}
      - alert: SweepStopped
        expr: mmtlab_sweep_active == 0 and mmtlab_sweep_finished == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.sweep }} stopped before it finished. Run the same command to resume it."}
      - alert: SweepStalled
        expr: >-
          sum by (sweep) (changes(mmtlab_epochs_total[30m])) == 0
          and on (sweep) mmtlab_sweep_stage{stage="training"}
          and on (sweep) mmtlab_sweep_active == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.sweep }} has finished no epoch for half an hour."}
      - alert: RunsCrashing
        expr: sum by (sweep) (delta(mmtlab_runs{state="crashed"}[30m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Runs of {{ $labels.sweep }} crashed. See `mmtlab status`."}
      - alert: TrackingAway
        expr: mmtlab_tracking_away == 1 and mmtlab_sweep_active == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.sweep }} cannot log to MLflow. Training continues."}
      - alert: RetrainingFailed
        expr: mmtlab_retraining_outcome{outcome="failed"} == 1
        labels: {severity: critical}
        annotations: {summary: "The latest retraining of {{ $labels.sweep }} failed."}
      - alert: RetrainingRefused
        expr: mmtlab_retraining_outcome{outcome="refused"} == 1
        labels: {severity: warning}
        annotations: {summary: "The new model of {{ $labels.sweep }} was worse than the champion."}
      - alert: RetrainingOverdue
        expr: time() - mmtlab_retraining_timestamp_seconds > 2 * 86400
        labels: {severity: warning}
        annotations: {summary: "No retraining of {{ $labels.sweep }} has ended for two days."}
