sources:
  batch:
  disk: {interval: 10s}
sinks:
  jsonl:
  csv:
  sqlite: {file: run.db}
