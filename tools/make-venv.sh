#!/bin/sh
# Make an environment with Python 3.11, the last on which MXNet imports. Without one, uv fetches it.
set -eu
folder=${1:-.venv}

for python in ${PYTHON:-} python3.11 python3 python "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.11*/bin/python; do
    if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null; then
        exec "$python" -m venv --clear "$folder"
    fi
done

echo "No Python 3.11 was found, so uv will get one."
if ! uv=$(command -v uv); then
    python3 -m venv .uv
    .uv/bin/pip install -q uv
    uv=.uv/bin/uv
fi
rm -rf "$folder"
"$uv" venv --python 3.11 --seed "$folder" || {
    echo "uv could not get Python 3.11. Going on with $(python3 --version), in which MXNet does not run."
    python3 -m venv --clear "$folder"
}
