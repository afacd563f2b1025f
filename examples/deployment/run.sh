#!/usr/bin/env bash
# Runs a server and four clients on loopback, in a new folder: run.sh [FOLDER] [PORT]
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
PATH=$here/../../.venv/bin:$PATH
folder=${1:-$(mktemp -d)}
port=${2:-8443}
hospitals=(leeds lyon porto turku)

mkdir -p "$folder"
cd "$folder"
echo "Working in $PWD. Each client's log is NAME.log there." >&2

# However this script ends, stop what it started, and nothing else.
trap 'kill $(jobs -pr) 2>/dev/null || true; wait' EXIT

# The coordinator.
fedcore server init server --address "127.0.0.1:$port"
cp "$here/job.toml" .
python "$here/prepare.py" data
for name in "${hospitals[@]}"; do
    (umask 077 && fedcore server invite server "$name" >"$name.token")
done
fedcore server run server job.toml --out run &
server=$!

# The hospitals. A real one would read each job before approving it, and require DP. Without noise, this run can
# be compared with its simulation byte for byte.
clients=()
for name in "${hospitals[@]}"; do
    fedcore client join "$name" - --data "data/$name.csv" --auto-approve --without-dp any \
        <"$name.token" 2>"$name.log" ||
        { cat "$name.log" >&2; exit 1; }
    fedcore client run "$name" --once 2>>"$name.log" &
    clients+=($!)
done

for process in "$server" "${clients[@]}"; do
    wait "$process"
done
fedcore server status server
echo "Each hospital has the model:" >&2
ls "$PWD"/*/runs/*/model.safetensors
