- id: shardlens
  name: shardlens
  description: Check the configured targets for sharding faults. shardlens must be on PATH.
  entry: shardlens check --format concise
  language: system
  files: '\.py$|(^|/)(shardlens|pyproject)\.toml$'
  pass_filenames: false
