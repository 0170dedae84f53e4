# Sourced by the other scripts, from the repository's root: builds .venv if it is missing or out of date.
stamp=$(cat pyproject.toml constraints.txt <(pwd) | cksum)
if [ "$(cat .venv/.built 2>/dev/null)" != "$stamp" ]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))'; then
        echo "rlserve needs Python 3.10 to 3.12; set PYTHON to one." >&2
        exit 1
    fi
    echo "Installing rlserve into .venv; this takes a few minutes, once." >&2
    [ -x .venv/bin/pip ] || "$python" -m venv .venv
    install=(.venv/bin/python -m pip install --quiet --quiet --disable-pip-version-check --constraint constraints.txt)
    "${install[@]}" torch # first and alone, so that no other package's range picks the build
    "${install[@]}" --editable ".[test,lint,docs]"
    echo "$stamp" >.venv/.built
fi
export PATH="$PWD/.venv/bin:$PATH"
