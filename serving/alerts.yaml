# Prometheus alert rules for `keras-advdetect serve --rest-port`. docs/monitoring.md says what to do about each.
groups:
  - name: keras-advdetect
    rules:
      - alert: GuardFlagRateHigh
        expr: max by (job) (advdetect_drift_alarm{output="is_adversarial"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The guard flags more images than its false-alarm rate explains.
      - alert: GuardScoresDrifted
        expr: max by (job) (advdetect_drift_alarm{output!="is_adversarial"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Traffic no longer scores as the calibration images did.
      - alert: GuardQueryAttack
        expr: >-
          sum by (job) (increase(advdetect_flagged_images_total{cause=~"class_change|retry"}[10m]))
          > 20 + 0.002 * sum by (job) (increase(advdetect_images_total[10m]))
        labels: {severity: warning}
        annotations:
          summary: Someone keeps sending variations of the same images.
      - alert: GuardBadPictures
        expr: >-
          sum by (job) (increase(advdetect_flagged_images_total{cause=~"unreadable|scaling"}[10m]))
          > 20 + 0.02 * sum by (job) (increase(advdetect_images_total[10m]))
        labels: {severity: warning}
        annotations:
          summary: Many picture files are damaged, too large, or image-scaling attacks.
      - alert: GuardHistoryOverflowing
        expr: max by (job) (increase(advdetect_history_pushed_out_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The history is full, and forgets images early. It is too small, or someone floods it.
      - alert: GuardPartDown
        expr: min by (job, part) (advdetect_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.part }} cannot answer, so requests fail.
      - alert: GuardRequestsFailing
        expr: >-
          sum by (job) (rate(advdetect_requests_total{code=~"UNAVAILABLE|INTERNAL|DEADLINE_EXCEEDED"}[5m]))
          > 0.05 * sum by (job) (rate(advdetect_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 5% of requests fail through no fault of their own.
      - alert: GuardSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(advdetect_request_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred takes more than 2.5 seconds.
