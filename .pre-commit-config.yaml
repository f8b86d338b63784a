# The tools are those of .venv, at the versions that CI uses.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: .venv/bin/ruff check --fix --force-exclude, language: unsupported, types: [python]}
      - {id: format, name: format, entry: .venv/bin/ruff format --force-exclude, language: unsupported, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: unsupported, files: ^platform/, pass_filenames: false}
      - {id: imports, name: imports, entry: .venv/bin/lint-imports, language: unsupported, files: ^platform/, pass_filenames: false}
