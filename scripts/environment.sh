# Sourced by the other scripts. `environment [EXTRA]` makes .venv if need be and puts it on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "prism needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
  return 1
}

environment() {
  local venv=$root/.venv python
  # The stamp is a copy of the requirements, written last: a broken or outdated install is redone.
  local stamp=$venv/installed${1:+-$1}
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing prism's dependencies into $venv (once)" >&2
    if [[ ! -x $venv/bin/pip ]]; then
      python=$(find_python)
      "$python" -m venv "$venv"
    fi
    "$venv/bin/python" -m pip install --disable-pip-version-check --editable "$root${1:+[$1]}" |
      { grep -E '^(Collecting|Installing)' || true; } >&2
    cp "$root/pyproject.toml" "$venv/installed"
    cp "$root/pyproject.toml" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
