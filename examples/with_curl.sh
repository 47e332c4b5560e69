#!/bin/sh
# Submit a JSON spec with curl and print its epochs as they end: with_curl.sh linear_ddp.json
set -eu
spec=${1:?Give a JSON spec, such as examples/linear_ddp.json}
jobs=${TRAINPORT_URL:-http://127.0.0.1:8000}/v1/jobs

call() { curl -sS ${TRAINPORT_API_KEY:+-H "Authorization: Bearer $TRAINPORT_API_KEY"} "$@"; }

if ! job=$(call --fail-with-body "$jobs" -H 'Content-Type: application/json' -d "@$spec"); then
    printf '%s\n' "$job" >&2
    exit 1
fi
id=$(printf '%s' "$job" | grep -o '"job_[^"]*"' | head -n 1 | tr -d '"')
echo "$id"

# Server-sent events, until the job ends.
call -N "$jobs/$id/stream" | grep --line-buffered '^data:.*"type": *"\(epoch\|status\)"'

# The last word on status decides the exit code.
call "$jobs/$id" | grep -q '"status": *"succeeded"'
