#!/usr/bin/env bash
# Installs layertap into ~/layertap-env on a cluster node. The cluster files run it.
#
#     setup_node.sh head|worker [PACKAGE...]
#
# Ray rejects a node whose Python patch version or Ray version differs from the head's, and a worker may be set up
# weeks after the head. So the head records its versions in ~/layertap-versions, which Ray copies to each worker.
set -euo pipefail

role=$1
extra_packages=("${@:2}")
clone=$(cd "$(dirname "$0")/.." && pwd)
environment=~/layertap-env
versions=~/layertap-versions
uv=~/uv/bin/uv

get_python_version() {
    "$environment/bin/python" -c 'import platform; print(platform.python_version())'
}

install_packages() {
    "$uv" pip install -q --compile-bytecode --python "$environment" --reinstall-package layertap \
        "$clone" "ray[default]" "${extra_packages[@]}" "$@"
}

# uv downloads a Python that the machine lacks, with the Python.h that Triton needs.
test -x "$uv" || { python3 -m venv ~/uv && ~/uv/bin/pip install -q uv; }

if [ "$role" = head ]; then
    test -d "$environment" || "$uv" venv -q --seed --python "$(cat "$clone/.python-version")" "$environment"
    install_packages
    mkdir -p "$versions"
    get_python_version > "$versions/python-version"
    "$uv" pip freeze --python "$environment" | grep == > "$versions/constraints.txt"
else
    python_version=$(cat "$versions/python-version")
    if [ ! -d "$environment" ] || [ "$(get_python_version)" != "$python_version" ]; then
        "$uv" venv -q --clear --seed --python "$python_version" "$environment"
    fi
    install_packages --constraints "$versions/constraints.txt"
fi
