apiVersion: 1
providers:
  - {name: mmtlab, folder: mmtlab, type: file, options: {path: /etc/grafana/mmtlab}}
