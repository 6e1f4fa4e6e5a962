#!/usr/bin/env bash
# Installs what the tests need, system packages included, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

if command -v apt-get > /dev/null; then
    mapfile -t packages < benchmark/envs/system-packages.txt
    if [ "$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2> /dev/null | grep -cx installed)" != ${#packages[@]} ]; then
        sudo=$([ "$(id -u)" = 0 ] || echo sudo)
        $sudo apt-get update -qq
        $sudo apt-get install -qq -y --no-install-recommends "${packages[@]}" > /dev/null
    fi
fi

[ -d .venv ] || python3 -m venv .venv
source .venv/bin/activate
unset PYTHONDONTWRITEBYTECODE  # otherwise every subprocess of a test compiles torch again
pip install --quiet --no-compile -e ".[benchmark,dev]"
python -m pytest "$@"
